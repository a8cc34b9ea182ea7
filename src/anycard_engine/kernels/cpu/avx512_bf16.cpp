// Keeps the inputs in bfloat16, which holds every code exactly. Slower than VNNI on many tokens.
#include "packed.h"
#include "plain.h"

namespace anycard {
namespace {

struct Avx512Bf16 : Bits512 {
  static constexpr int kTokens = 8;
  using Sums = Floats;

  struct Block {
    int32_t values[kBlock / 2];
    float minus_sum;
  };

  INLINE void prepare(const float* inputs, int bits, Block& block) {
    using Halves = int16_t __attribute__((vector_size(64)));
    auto values = Halves(_mm512_cvtne2ps_pbh(load<Floats>(inputs + 16), load<Floats>(inputs)));
    if (bits == 4) {  // A shifted word holds two codes that are four columns apart.
      values = __builtin_shuffle(values, Halves{0,  4,  1,  5,  2,  6,  3,  7,  8,  12, 9,
                                                13, 10, 14, 11, 15, 16, 20, 17, 21, 18, 22,
                                                19, 23, 24, 28, 25, 29, 26, 30, 27, 31});
    }
    store(block.values, values);
    block.minus_sum = -sum(Floats(Words(values) << 16) + Floats(Words(values) & 0xffff0000));
  }

  // Two codes to a lane, each less the middle code.
  template <int Bits>
  INLINE Ints unpack(Ints words, int step) {
    if (Bits == 4) {
      const Floats codes = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
      // Twice over, since the lookup reads a fifth bit.
      const auto table = __m512i(_mm512_cvtne2ps_pbh(codes, codes));
      return Ints(_mm512_permutexvar_epi16(__m512i(words >> 4 * step), table));
    }
    const auto code = [&](int byte) {
      return Words(__builtin_convertvector((words >> 8 * byte & 255) - 128, Floats));
    };
    return Ints(code(2 * step) >> 16 | code(2 * step + 1));
  }

  template <int Bits, bool HasZeros>
  INLINE Sums begin(const Block& block, Ints zeros) {
    return HasZeros ? __builtin_convertvector(zeros, Floats) * block.minus_sum : Sums{};
  }

  template <int Bits>
  INLINE void add(Sums& sums, Ints codes, Ints inputs) {
    sums = _mm512_dpbf16_ps(sums, __m512bh(codes), __m512bh(inputs));
  }

  template <int Bits, bool HasZeros>
  INLINE Floats finish(Sums sums, const Block&, Ints) {
    return sums;
  }
};

}  // namespace

const Path kAvx512Bf16 = {packed_kernel<Avx512Bf16>(), Plain<Bits512>::kKernel};

}  // namespace anycard
