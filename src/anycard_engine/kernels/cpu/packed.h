// The product with 4-bit or 8-bit weights, in any format `F` and any arithmetic `A`.
//
// A lane is one output, and a step multiplies its next codes by four bytes of a token's block.
// Codes are unpacked in registers, once for all the tokens of a tile.
#pragma once

#include <initializer_list>

#include "formats.h"

namespace anycard {
namespace {

constexpr int kNearGroups = 16;  // How far ahead of one token its scales and zero points are fetched.

// Computes `Vectors` of the tile's two vectors of rows, from number `first` on.
template <class A, class F, int Tokens, int Vectors = 2>
__attribute__((noinline)) void multiply_packed(const Tile& tile, int first = 0) {
  using Ints = typename A::Ints;
  using Floats = typename A::Floats;
  constexpr int kWords = kBlock * F::kBits / 32, kSteps = sizeof(A::Block::values) / 4 / kWords;
  constexpr int kParts = F::kScalesInBlock;
  const Matrix& matrix = tile.matrix;
  const Float type = tile.type;
  const int64_t panel = tile.first_row / kPanel + first, groups = matrix.groups();
  const int64_t panel_bytes = kPanel * matrix.row_bytes(type);
  // A tile's second vector of rows is the next panel, or the other half of this one.
  constexpr bool kIsWide = A::kLanes == kPanel;
  const int64_t second_scales = kIsWide ? groups * kPanel : A::kLanes;
  const int64_t blocks_in_group = F::kHasByteScales ? 1 : matrix.group / kBlock;
  const char* const all_scales = matrix.scales;
  const char* scales_ahead = all_scales + (tile.first_row + (2 + first) * A::kLanes) * groups;
  constexpr int kLines = Vectors * A::kLanes * kWords * 4 / kLine;  // Those that a block reads.
  const char* words = matrix.words + panel * panel_bytes;
  const char* ahead = Vectors == 1 ? words + kNear : tile.ahead;
  const int lines = Vectors == 1 ? kLines : tile.lines;
  const bool once = tile.is_read_once;
  auto* blocks = reinterpret_cast<const typename A::Block*>(tile.blocks);
  auto* const end = blocks + matrix.blocks() * Tokens;
  // A large tile's totals stay in memory, which leaves the registers to its sums.
  constexpr bool kIsSmall = A::kTokens == kMostTokens ? Tokens <= kSmallTile : 3 * Tokens <= A::kTokens;
  Floats in_registers[Tokens][2];
  auto* const totals = kIsSmall ? in_registers : reinterpret_cast<Floats(*)[2]>(tile.totals);
  UNROLLED for (int t = 0; t < Tokens; ++t) totals[t][0] = totals[t][1] = Floats{};

  for (int64_t at = panel * groups * kPanel; blocks < end; at += kParts * kPanel) {
    Floats scales[2];
    const auto read_scales = [&](int part) __attribute__((always_inline)) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        scales[v] = F::template scales<A>(all_scales, at + part * kPanel + v * second_scales, type);
      }
    };
    if (!F::kHasByteScales) read_scales(0);
    if (!F::kHasByteScales && Tokens == 1) {
      const int64_t soon = at + kNearGroups * kPanel;
      _mm_prefetch(all_scales + soon * (F::kIsFp8 ? 4 : size_of(type)), _MM_HINT_T0);
      if (F::kHasZeros) _mm_prefetch(matrix.zeros + soon, _MM_HINT_T0);
    }
    Ints zeros[2] = {};  // As distances from the middle code.
    UNROLLED for (int v = 0; F::kHasZeros && v < Vectors; ++v) {
      zeros[v] = A::bytes(matrix.zeros + at + v * second_scales) - (1 << (F::kBits - 1));
    }
    for (int64_t left = blocks_in_group; left && blocks < end; --left, blocks += Tokens) {
      fetch<kLines>(ahead, lines, once);
      // The scheduler fetches a batch's other scales all at once. These are so many that it would stall.
      if (F::kHasByteScales) {
        _mm_prefetch(scales_ahead, _MM_HINT_T1);
        scales_ahead += Vectors * A::kLanes * kParts;
      }
      UNROLLED for (int part = 0; part < kParts; ++part) {
        typename A::Sums sums[Tokens][2];
        UNROLLED for (int t = 0; t < Tokens; ++t) UNROLLED for (int v = 0; v < Vectors; ++v) {
          sums[t][v] = A::template begin<F>(blocks[t], zeros[v], part);
        }
        UNROLLED for (int word = 0; word < kWords / kParts; ++word, words += kLine) {
          UNROLLED for (int step = 0; step < kSteps; ++step) {
            decltype(A::template unpack<F>(words, 0, 0)) codes[2];
            UNROLLED for (int v = 0; v < Vectors; ++v) {
              codes[v] = kIsWide ? A::template unpack<F>(words + v * panel_bytes, 0, step)
                                 : A::template unpack<F>(words, v, step);
            }
            const int value = (part * kWords / kParts + word) * kSteps + step;
            UNROLLED for (int t = 0; t < Tokens; ++t) {
              const Ints inputs = Ints{} + blocks[t].values[value];
              UNROLLED for (int v = 0; v < Vectors; ++v) A::template add<F>(sums[t][v], codes[v], inputs);
            }
          }
        }
        if (F::kHasByteScales) read_scales(part);  // Each is used once, so it is read late.
        UNROLLED for (int t = 0; t < Tokens; ++t) UNROLLED for (int v = 0; v < Vectors; ++v) {
          const Floats product = A::template finish<F>(sums[t][v], blocks[t], zeros[v]);
          totals[t][v] = A::fma(product, scales[v], totals[t][v]);
        }
        if (!kIsSmall) asm volatile("" ::: "memory");
      }
    }
  }
  UNROLLED for (int t = 0; kIsSmall && t < Tokens; ++t) UNROLLED for (int v = 0; v < Vectors; ++v) {
    store(tile.totals + (2 * t + first + v) * A::kLanes, totals[t][v]);
  }
}

template <class A, class F, int Tokens = A::kTokens>
void choose_tokens(const Tile& tile) {
  if constexpr (Tokens > 1) {
    if (tile.tokens < Tokens) return choose_tokens<A, F, Tokens - 1>(tile);
  }
  if constexpr (kReadsPanelsInTurn<A, Tokens>) {
    for (int first : {0, 1}) multiply_packed<A, F, 1, 1>(tile, first);
  } else {
    multiply_packed<A, F, Tokens>(tile);
  }
}

template <class A>
void choose_packed(const Tile& tile) {
  using enum Encoding;
  const Matrix& matrix = tile.matrix;
  if (matrix.encoding == nvfp4) return choose_tokens<A, Format<nvfp4, 4>>(tile);
  if (matrix.encoding == mxfp4) return choose_tokens<A, Format<mxfp4, 4>>(tile);
  static constexpr void (*kinds[2][2])(const Tile&) = {
      {choose_tokens<A, Format<integer, 4>>, choose_tokens<A, Format<integer, 4, true>>},
      {choose_tokens<A, Format<integer, 8>>, choose_tokens<A, Format<integer, 8, true>>}};
  kinds[matrix.bits == 8][matrix.zeros != nullptr](tile);
}

template <class A>
void choose_fp8(const Tile& tile) {
  using enum Encoding;
  if (tile.matrix.encoding == mxfp8) return choose_tokens<A, Format<mxfp8, 8>>(tile);
  choose_tokens<A, Format<fp8, 8>>(tile);
}

template <class A>
void prepare_packed(const Matrix& matrix, Float, const float* inputs, char* blocks, int64_t stride) {
  for (int64_t column = 0; column < matrix.columns; column += kBlock, blocks += stride) {
    A::prepare(inputs + column, matrix, *reinterpret_cast<typename A::Block*>(blocks));
  }
}

template <class A>
constexpr Kernel kernel_of(void (*multiply)(const Tile&)) {
  static_assert(A::kTokens <= kMostTokens);
  return {2 * A::kLanes, A::kTokens, sizeof(typename A::Block), prepare_packed<A>, multiply};
}

template <class A>
constexpr Kernel kPacked = kernel_of<A>(choose_packed<A>);

template <class A>
constexpr Kernel kFp8 = kernel_of<A>(choose_fp8<A>);

}  // namespace
}  // namespace anycard
