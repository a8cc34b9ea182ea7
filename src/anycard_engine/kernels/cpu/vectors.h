// The two vector widths under one set of names.
// Each path compiles its own copy, so nothing here may have external linkage.
#pragma once

#include <immintrin.h>

#include <cstring>
#include <initializer_list>

#include "kernel.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE static inline __attribute__((always_inline))

namespace anycard {
namespace {

struct Bits256 {
  static constexpr int kLanes = 8;
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Bytes = uint8_t __attribute__((vector_size(32)));
  using Floats = __m256;

  INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  INLINE Floats all(float value) { return _mm256_set1_ps(value); }
  INLINE Ints bytes(const uint8_t* at) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))); }
  INLINE Ints signed_bytes(const int8_t* at) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(at))); }
  INLINE Ints pairs_dot(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
  // These three work within each 16 bytes.
  INLINE Ints look_up(__m128i table, Ints indices) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(indices)));
  }
  INLINE Ints reorder(Ints bytes, __m128i order) {
    return Ints(_mm256_shuffle_epi8(__m256i(bytes), _mm256_broadcastsi128_si256(order)));
  }
  INLINE Ints interleave(Ints low, Ints high, int half) {
    const auto a = __m256i(low), b = __m256i(high);
    return Ints(half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
  }
  INLINE Ints bytes_dot(Ints unsigned_bytes, Ints signed_bytes) {
    return Ints(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
  }
  // Moves each code's bits into a float16, which keeps subnormals exact but is 256 times too small.
  INLINE Floats small_e4m3(const char* at) {
    const __m128i codes = _mm_cvtepi8_epi16(_mm_loadu_si64(at));
    return _mm256_cvtph_ps(_mm_slli_epi16(codes, 7) & _mm_set1_epi16(~0x4000));
  }
  INLINE Floats floats(const char* at, Float type) {
    if (type == Float::float32) return _mm256_loadu_ps(reinterpret_cast<const float*>(at));
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
    if (type == Float::float16) return _mm256_cvtph_ps(halves);
    return Floats(Words(_mm256_cvtepu16_epi32(halves)) << 16);
  }
  INLINE float sum(Floats all) {
    __m128 part = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
    part += _mm_movehl_ps(part, part);
    return part[0] + part[1];
  }
  INLINE float highest(Floats all) {
    __m128 part = _mm_max_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
    part = _mm_max_ps(part, _mm_movehl_ps(part, part));
    return part[0] > part[1] ? part[0] : part[1];
  }
};

#ifdef __AVX512F__
struct Bits512 {
  static constexpr int kLanes = 16;
  using Ints = int32_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Bytes = uint8_t __attribute__((vector_size(64)));
  using Floats = __m512;

  INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  INLINE Floats all(float value) { return _mm512_set1_ps(value); }
  INLINE Ints bytes(const uint8_t* at) {
    return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))));
  }
  INLINE Ints signed_bytes(const int8_t* at) {
    return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))));
  }
  INLINE Ints pairs_dot(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
  INLINE Ints look_up(__m128i table, Ints indices) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), __m512i(indices)));
  }
  INLINE Ints reorder(Ints bytes, __m128i order) {
    return Ints(_mm512_shuffle_epi8(__m512i(bytes), _mm512_broadcast_i32x4(order)));
  }
  INLINE Ints interleave(Ints low, Ints high, int half) {
    const auto a = __m512i(low), b = __m512i(high);
    return Ints(half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
  }
  INLINE Ints bytes_dot(Ints unsigned_bytes, Ints signed_bytes) {
    return Ints(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
  }
  INLINE Floats small_e4m3(const char* at) {
    const __m256i codes = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
    return _mm512_cvtph_ps(_mm256_slli_epi16(codes, 7) & _mm256_set1_epi16(~0x4000));
  }
  INLINE Floats floats(const char* at, Float type) {
    if (type == Float::float32) return _mm512_loadu_ps(at);
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
    if (type == Float::float16) return _mm512_cvtph_ps(halves);
    return Floats(Words(_mm512_cvtepu16_epi32(halves)) << 16);
  }
  INLINE float sum(Floats all) { return _mm512_reduce_add_ps(all); }
  INLINE float highest(Floats all) { return _mm512_reduce_max_ps(all); }
};
#endif

template <class T>
INLINE T load(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

// Rounds to nearest even, in the low half of each word.
INLINE Bits256::Words to_bfloat16(__m256 values) {
  const auto bits = Bits256::Words(values);
  return values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits256::Words{} + 0x7fc0;
}

// Within 3e-7 of it, for arguments from -87 to 88.
template <class Width>
INLINE typename Width::Floats exponential(typename Width::Floats x) {
  using Floats = typename Width::Floats;
  // Adding so large a number rounds to an integer, which is then in the float's lowest bits.
  const Floats anchored = Width::fma(x, Width::all(1.442695041f), Width::all(0x1.8p23f + 127));
  const Floats twos = anchored - (0x1.8p23f + 127);
  const Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts.
  Floats series = Width::all(1 / 720.f);
  UNROLLED for (float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f}) series = series * rest + term;
  return series * Floats(typename Width::Words(anchored) << 23);
}

// One token only waits for memory, which gives a sixth more when a tile's panels are read in turn.
template <class Width, int Tokens>
constexpr bool kReadsPanelsInTurn = Tokens == 1 && Width::kLanes == kPanel;
// How far ahead they are then fetched, in bytes. Of 2, 4 and 8 KiB, this was best on Zen 5.
constexpr int kNear = 4096;

// Into the second-level cache: the first has too few buffers to keep memory busy.
// Lines that are read `once` leave the caches first, so the interpreter's own stay there.
template <int Usual = 0>
INLINE void fetch(const char*& ahead, int lines, bool once = false) {
  if (lines != Usual) {
    for (int line = 0; line < lines; ++line, ahead += kLine) _mm_prefetch(ahead, _MM_HINT_T1);
    return;
  }
  if (once) {
    UNROLLED for (int line = 0; line < Usual; ++line) _mm_prefetch(ahead + line * kLine, _MM_HINT_NTA);
  } else {
    UNROLLED for (int line = 0; line < Usual; ++line) _mm_prefetch(ahead + line * kLine, _MM_HINT_T1);
  }
  ahead += Usual * kLine;
}

}  // namespace
}  // namespace anycard
