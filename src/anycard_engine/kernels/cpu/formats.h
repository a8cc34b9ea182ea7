// What a kernel knows about its weights when it is compiled, and how it reads their scales.
#pragma once

#include "vectors.h"

namespace anycard {
namespace {

template <Encoding E, int Bits, bool HasZeros = false>
struct Format {
  static constexpr int kBits = Bits;
  static constexpr bool kHasZeros = HasZeros;
  static constexpr bool kIsFp4 = E != Encoding::integer && Bits == 4;
  static constexpr bool kIsFp8 = E == Encoding::fp8;
  static constexpr bool kHasByteScales = has_byte_scales(E);
  static constexpr int kScalesInBlock = E == Encoding::nvfp4 ? 2 : 1;

  // A vector of scales, from the matrix's scale number `at` on.
  template <class Width>
  INLINE typename Width::Floats scales(const char* all, int64_t at, Float type) {
    if (E == Encoding::integer) return Width::floats(all + at * size_of(type), type);
    if (E == Encoding::fp8) return Width::floats(all + at * 4, Float::float32);
    if (E == Encoding::nvfp4) return Width::small_e4m3(all + at);
    // An E8M0 scale is a float's exponent.
    return typename Width::Floats(Width::bytes(reinterpret_cast<const uint8_t*>(all + at)) << 23);
  }
};

// FP4 codes are doubled, to make them integers, and NVFP4's scales are read 256 times too small.
// This factor on the inputs makes up for both.
constexpr float fp4_correction(Encoding encoding) {
  if (encoding == Encoding::mxfp4) return 0.5f;
  return encoding == Encoding::nvfp4 ? 128 : 1;
}

}  // namespace
}  // namespace anycard
