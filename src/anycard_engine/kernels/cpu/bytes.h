// Integer arithmetic: inputs are rounded to signed bytes, with a scale for each block.
#pragma once

#include <initializer_list>

#include "formats.h"

namespace anycard {
namespace {

// Add an integer below 2^22 to this float's bits, and its value grows by that integer.
// Sums start from it, so one fused multiply-add both converts and scales them.
constexpr float kAnchor = 0x1.8p23f;
constexpr int32_t kAnchorBits = 0x4b400000;

// Twice an FP4 value is an integer from -12 to 12. Adding this makes it an unsigned byte.
constexpr int kFp4Middle = 12;

using Eight = Bits256::Ints;

INLINE Eight exchange(Eight lanes, int distance) {
  return __builtin_shuffle(lanes, Eight{0, 1, 2, 3, 4, 5, 6, 7} ^ distance);
}

struct Rounded {
  __m256i values;
  float scale;
};

INLINE Rounded round_block(const float* inputs) {
  // Compared as integers, so that a NaN wins and reaches the output.
  const auto larger = [](Eight a, Eight b) { return a > b ? a : b; };
  Eight most{};
  UNROLLED for (int i = 0; i < 4; ++i) most = larger(most, load<Eight>(inputs + 8 * i) & INT32_MAX);
  UNROLLED for (int by : {4, 2, 1}) most = larger(most, exchange(most, by));
  // Two bits short of a float's precision, which makes its product with the anchor exact.
  const float scale = __builtin_bit_cast(float, Eight(__m256(most) / 127.f)[0] & ~3);
  const float inverse = scale > 1e-35f ? 1 / scale : 0;
  __m256i rounded[4];
  UNROLLED for (int i = 0; i < 4; ++i) {
    rounded[i] = _mm256_cvtps_epi32(load<__m256>(inputs + 8 * i) * inverse);
  }
  const __m256i values = _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                            _mm256_packs_epi32(rounded[2], rounded[3]));
  return {_mm256_permutevar8x32_epi32(values, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)), scale};
}

template <class Width>
struct OnBytes : Width {
  using Ints = typename Width::Ints;
  using Floats = typename Width::Floats;
  using Sums = Ints;
  static constexpr bool kSumsInHalves = false;  // Whether small codes are summed in 16 bits.

  struct Block {
    int32_t values[kBlock / 4];
    int32_t start;  // The anchor, less the middle code times the values' sum.
    union {
      int32_t minus_sum;     // For zero points, in the low half.
      int32_t second_start;  // NVFP4 sums each half of the block on its own.
    };
    float scale, offset;
  };

  INLINE void prepare(const float* inputs, const Matrix& matrix, Block& block) {
    prepare_in_halves(inputs, matrix, block);
    if (matrix.encoding == Encoding::integer) return;
    block.start = kAnchorBits + add_halves(block.start);
    block.second_start = kAnchorBits + add_halves(block.second_start);
  }

  // Leaves each of FP4's starts as two 16-bit halves, without the anchor.
  INLINE void prepare_in_halves(const float* inputs, const Matrix& matrix, Block& block) {
    const int bits = matrix.bits;
    auto [values, scale] = round_block(inputs);
    block.scale = scale * fp4_correction(matrix.encoding);
    block.offset = -kAnchor * block.scale;
    if (bits == 4) {  // A word's low nibbles are its even columns.
      const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
      values = _mm256_shuffle_epi8(values, _mm256_broadcastsi128_si256(order));
    }
    store(block.values, values);
    // Each 16-bit sum covers the values that one half of an AVX2 sum does.
    const bool is_fp4 = matrix.encoding != Encoding::integer;
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(is_fp4 ? kFp4Middle : 1), values);
    UNROLLED for (int by : {1, 2, 4}) {
      if (by == 4 && matrix.encoding == Encoding::nvfp4) break;
      sums = _mm256_add_epi16(sums, __m256i(exchange(Eight(sums), by)));
    }
    const auto minus_sums = Eight(_mm256_sub_epi16(__m256i{}, sums));
    if (is_fp4) {
      block.start = minus_sums[0];
      block.second_start = minus_sums[4];
    } else {
      const int32_t minus_sum = add_halves(minus_sums[0]);
      block.start = kAnchorBits + (minus_sum << (bits - 1));
      block.minus_sum = minus_sum & 0xffff;
    }
  }

  INLINE int32_t add_halves(int32_t pair) { return int16_t(pair) + (pair >> 16); }

  template <class F>
  INLINE Ints unpack(const char* line, int half, int step) {
    const auto words = load<Ints>(line + half * sizeof(Ints));
    if (F::kBits == 8) return words;
    const Ints codes = words >> 4 * step & 0x0f0f0f0f;
    const __m128i fp4 = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return F::kIsFp4 ? Width::look_up(fp4, codes) : codes;
  }

  template <class F>
  INLINE Sums begin(const Block& block, Ints zeros, int part) {
    const Ints start = Ints{} + (part ? block.second_start : block.start);
    return F::kHasZeros ? start + Width::pairs_dot(zeros, Ints{} + block.minus_sum) : start;
  }

  template <class F>
  INLINE Floats finish(Sums sums, const Block& block, Ints) {
    return Width::fma(Floats(sums), Width::all(block.scale), Width::all(block.offset));
  }
};

}  // namespace
}  // namespace anycard
