// Rows of any float type, to and from float32.
#pragma once

#include "vectors.h"

namespace anycard {
namespace {

inline void widen(const char* from, Float type, int64_t count, float* to) {
  const int size = size_of(type);
  int64_t at = 0;
  for (; at + 8 <= count; at += 8) store(to + at, Bits256::floats(from + at * size, type));
  if (at == count) return;
  char rest[32] = {};
  std::memcpy(rest, from + at * size, (count - at) * size);
  const __m256 last = Bits256::floats(rest, type);
  std::memcpy(to + at, &last, (count - at) * 4);
}

// Reads `from` in whole vectors.
inline void narrow(const float* from, Float type, int64_t count, char* to) {
  if (type == Float::float32) return void(std::memcpy(to, from, count * 4));
  for (int64_t at = 0; at < count; at += 8) {
    const __m256 values = load<__m256>(from + at);
    __m128i halves;
    if (type == Float::float16) {
      halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    } else {
      const auto words = __m256i(to_bfloat16(values));
      halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    }
    if (at + 8 <= count) store(to + at * 2, halves);
    else std::memcpy(to + at * 2, &halves, (count - at) * 2);
  }
}

}  // namespace
}  // namespace anycard
