// The product with 4-bit or 8-bit weights, for any arithmetic `A`.
//
// A lane is one output, and a step multiplies its next codes by four bytes of a token's block.
// Codes are unpacked in registers, once for all the tokens of a tile.
#pragma once

#include "vectors.h"

namespace anycard {
namespace {

template <class A, int Bits, bool HasZeros, int Tokens>
void multiply_packed(const Tile& tile) {
  using Ints = typename A::Ints;
  using Floats = typename A::Floats;
  constexpr int kWords = kBlock * Bits / 32, kSteps = sizeof(A::Block::values) / 4 / kWords;
  const Matrix& matrix = tile.matrix;
  const Float type = tile.type;
  const int64_t panel = tile.first_row / kPanel, groups = matrix.groups();
  const int64_t panel_bytes = kPanel * matrix.row_bytes(type);
  // A tile's second vector of rows is the next panel, or the other half of this one.
  const int64_t second_words = A::kLanes == kPanel ? panel_bytes : A::kLanes * 4;
  const int64_t second_scales = A::kLanes == kPanel ? groups * kPanel : A::kLanes;
  const char *words = matrix.words + panel * panel_bytes, *ahead = tile.ahead;
  const int lines = tile.lines;
  auto* blocks = reinterpret_cast<const typename A::Block*>(tile.blocks);
  auto* const end = blocks + matrix.blocks() * Tokens;
  // A large tile's totals stay in memory, which leaves the registers to its sums.
  constexpr bool kIsSmall = 3 * Tokens <= A::kTokens;
  Floats in_registers[Tokens][2];
  auto* const totals = kIsSmall ? in_registers : reinterpret_cast<Floats(*)[2]>(tile.totals);
  UNROLLED for (int t = 0; t < Tokens; ++t) totals[t][0] = totals[t][1] = Floats{};

  for (int64_t at = panel * groups * kPanel; blocks < end; at += kPanel) {
    Floats scales[2];
    Ints zeros[2] = {};  // As distances from the middle code.
    UNROLLED for (int v = 0; v < 2; ++v) {
      scales[v] = A::floats(matrix.scales + (at + v * second_scales) * size_of(type), type);
      if (HasZeros) zeros[v] = A::bytes(matrix.zeros + at + v * second_scales) - (1 << (Bits - 1));
    }
    for (int64_t left = matrix.group / kBlock; left && blocks < end; --left, blocks += Tokens) {
      fetch<2 * A::kLanes * kWords * 4 / kLine>(ahead, lines);
      typename A::Sums sums[Tokens][2];
      UNROLLED for (int t = 0; t < Tokens; ++t) UNROLLED for (int v = 0; v < 2; ++v) {
        sums[t][v] = A::template begin<Bits, HasZeros>(blocks[t], zeros[v]);
      }
      UNROLLED for (int word = 0; word < kWords; ++word, words += kPanel * 4) {
        UNROLLED for (int step = 0; step < kSteps; ++step) {
          Ints codes[2];
          UNROLLED for (int v = 0; v < 2; ++v) {
            codes[v] = A::template unpack<Bits>(load<Ints>(words + v * second_words), step);
          }
          UNROLLED for (int t = 0; t < Tokens; ++t) {
            const Ints inputs = Ints{} + blocks[t].values[word * kSteps + step];
            UNROLLED for (int v = 0; v < 2; ++v) A::template add<Bits>(sums[t][v], codes[v], inputs);
          }
        }
      }
      UNROLLED for (int t = 0; t < Tokens; ++t) UNROLLED for (int v = 0; v < 2; ++v) {
        const Floats product = A::template finish<Bits, HasZeros>(sums[t][v], blocks[t], zeros[v]);
        totals[t][v] = A::fma(product, scales[v], totals[t][v]);
      }
      if (!kIsSmall) asm volatile("" ::: "memory");
    }
  }
  UNROLLED for (int t = 0; kIsSmall && t < Tokens; ++t) UNROLLED for (int v = 0; v < 2; ++v) {
    store(tile.totals + (2 * t + v) * A::kLanes, totals[t][v]);
  }
}

template <class A, int Tokens = A::kTokens>
void choose_packed(const Tile& tile) {
  if constexpr (Tokens > 1) {
    if (tile.tokens < Tokens) return choose_packed<A, Tokens - 1>(tile);
  }
  static constexpr void (*kinds[2][2])(const Tile&) = {
      {multiply_packed<A, 4, false, Tokens>, multiply_packed<A, 4, true, Tokens>},
      {multiply_packed<A, 8, false, Tokens>, multiply_packed<A, 8, true, Tokens>}};
  kinds[tile.matrix.bits == 8][tile.matrix.zeros != nullptr](tile);
}

template <class A>
void prepare_packed(const Matrix& matrix, Float, const float* inputs, char* blocks, int64_t stride) {
  for (int64_t column = 0; column < matrix.columns; column += kBlock, blocks += stride) {
    A::prepare(inputs + column, matrix.bits, *reinterpret_cast<typename A::Block*>(blocks));
  }
}

template <class A>
constexpr Kernel packed_kernel() {
  static_assert(A::kTokens <= kMostTokens);
  return {2 * A::kLanes, A::kTokens, sizeof(typename A::Block), prepare_packed<A>, choose_packed<A>};
}

}  // namespace
}  // namespace anycard
