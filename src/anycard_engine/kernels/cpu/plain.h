// The product with unquantized weights, such as a head's. They are read where they lie, in rows,
// and neither they nor the inputs are rounded.
#pragma once

#include "vectors.h"

namespace anycard {
namespace {

template <class Width>
struct Plain {
  using Floats = typename Width::Floats;
  static constexpr int kLanes = Width::kLanes;
  static constexpr int kRowsAtOnce = kLanes / 4, kTokens = 4;

  // A vector of bfloat16 widens fastest as its even and its odd halves.
  template <Float Type>
  INLINE Floats widen(const char* at, int half) {
    if (Type != Float::bfloat16) return Width::floats(at + half * kLanes * size_of(Type), Type);
    const auto words = load<typename Width::Words>(at);
    return Floats(half ? words & 0xffff0000 : words << 16);
  }

  static void prepare(const Matrix& matrix, Float type, const float* inputs, char* blocks,
                      int64_t stride) {
    const auto evens = [] {
      typename Width::Ints lanes;
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = 2 * lane;
      return lanes;
    }();
    for (int64_t column = 0; column < matrix.columns; column += 2 * kLanes) {
      const Floats low = load<Floats>(inputs + column), high = load<Floats>(inputs + column + kLanes);
      char* const at = blocks + column / kBlock * stride + column % kBlock * 4;
      const bool split = type == Float::bfloat16;
      store(at, split ? __builtin_shuffle(low, high, evens) : low);
      store(at + sizeof low, split ? __builtin_shuffle(low, high, evens + 1) : high);
    }
  }

  template <Float Type, int Tokens>
  static void multiply(const Tile& tile) {
    const Matrix& matrix = tile.matrix;
    const char* ahead = tile.ahead;
    constexpr int kPasses = kMostRows / kRowsAtOnce;
    const int lines = (tile.lines + kPasses - 1) / kPasses;
    const bool once = tile.is_read_once;
    for (int first = 0; first < kMostRows; first += kRowsAtOnce) {
      const char* rows[kRowsAtOnce];
      UNROLLED for (int r = 0; r < kRowsAtOnce; ++r) {
        int64_t row = tile.first_row + first + r;
        if (row >= matrix.rows) row = 0;  // It is computed, and not stored.
        rows[r] = matrix.words + (matrix.row_list ? matrix.row_list[row] : row) * matrix.row_bytes(Type);
      }
      Floats sums[Tokens][kRowsAtOnce] = {};
      auto* blocks = reinterpret_cast<const float(*)[kBlock]>(tile.blocks);
      for (int64_t column = 0; column < matrix.columns; column += kBlock, blocks += Tokens) {
        fetch<kRowsAtOnce>(ahead, lines, once);
        UNROLLED for (int part = 0; part < kBlock / kLanes; ++part) {
          const int64_t at = (column + part / 2 * 2 * kLanes) * size_of(Type);
          Floats weights[kRowsAtOnce];
          UNROLLED for (int r = 0; r < kRowsAtOnce; ++r) weights[r] = widen<Type>(rows[r] + at, part % 2);
          UNROLLED for (int t = 0; t < Tokens; ++t) {
            const Floats inputs = load<Floats>(blocks[t] + part * kLanes);
            UNROLLED for (int r = 0; r < kRowsAtOnce; ++r) {
              sums[t][r] = Width::fma(weights[r], inputs, sums[t][r]);
            }
          }
        }
      }
      UNROLLED for (int t = 0; t < Tokens; ++t) UNROLLED for (int r = 0; r < kRowsAtOnce; ++r) {
        tile.totals[t * kMostRows + first + r] = Width::sum(sums[t][r]);
      }
    }
  }

  template <int Tokens = kTokens>
  static void choose(const Tile& tile) {
    if constexpr (Tokens > 1) {
      if (tile.tokens < Tokens) return choose<Tokens - 1>(tile);
    }
    if (tile.type == Float::bfloat16) return multiply<Float::bfloat16, Tokens>(tile);
    if (tile.type == Float::float16) return multiply<Float::float16, Tokens>(tile);
    multiply<Float::float32, Tokens>(tile);
  }

  static constexpr Kernel kKernel = {kMostRows, kTokens, kBlock * 4, prepare, choose<>};
};

}  // namespace
}  // namespace anycard
