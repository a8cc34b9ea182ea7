// Keeps the inputs in bfloat16, which holds every code exactly. Slower than VNNI on many tokens.
#include "attend.h"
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

  INLINE void prepare(const float* inputs, const Matrix& matrix, Block& block) {
    using Halves = int16_t __attribute__((vector_size(64)));
    const float factor = matrix.is_fp8() ? 256 : fp4_correction(matrix.encoding);
    const Floats low = load<Floats>(inputs) * factor, high = load<Floats>(inputs + 16) * factor;
    auto values = Halves(_mm512_cvtne2ps_pbh(high, low));
    if (matrix.bits == 4) {  // A shifted word holds two codes that are four columns apart.
      values = __builtin_shuffle(values, Halves{0,  4,  1,  5,  2,  6,  3,  7,  8,  12, 9,
                                                13, 10, 14, 11, 15, 16, 20, 17, 21, 18, 22,
                                                19, 23, 24, 28, 25, 29, 26, 30, 27, 31});
    }
    store(block.values, values);
    block.minus_sum = -sum(Floats(Words(values) << 16) + Floats(Words(values) & 0xffff0000));
  }

  // Two codes to a lane, each less the middle code if it is an integer.
  template <class F>
  INLINE Ints unpack(const char* line, int, int step) {
    const auto words = load<Ints>(line);
    if (F::kBits == 4) {
      const Floats integers = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
      const Floats fp4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
      const Floats codes = F::kIsFp4 ? fp4 : integers;
      // Twice over, since the lookup reads a fifth bit.
      const auto table = __m512i(_mm512_cvtne2ps_pbh(codes, codes));
      return Ints(_mm512_permutexvar_epi16(__m512i(words >> 4 * step), table));
    }
    const auto code = [&](int byte) {
      return Words(__builtin_convertvector((words >> 8 * byte & 255) - 128, Floats));
    };
    return Ints(code(2 * step) >> 16 | code(2 * step + 1));
  }

  template <class F>
  INLINE Sums begin(const Block& block, Ints zeros, int) {
    return F::kHasZeros ? __builtin_convertvector(zeros, Floats) * block.minus_sum : Sums{};
  }

  template <class F>
  INLINE void add(Sums& sums, Ints codes, Ints inputs) {
    sums = _mm512_dpbf16_ps(sums, __m512bh(codes), __m512bh(inputs));
  }

  template <class F>
  INLINE Floats finish(Sums sums, const Block&, Ints) {
    return sums;
  }
};

struct Fp8OnBf16 : Avx512Bf16 {
  // A normal code only has its bits moved, and a subnormal one is looked up. Both come out 256
  // times too small, which `prepare` makes up for.
  template <class F>
  INLINE Ints unpack(const char* line, int, int step) {
    const __m128i twice = _mm_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13);
    const auto codes = __m512i(reorder(load<Ints>(line), _mm_add_epi8(twice, _mm_set1_epi8(2 * step))));
    const auto all = [](int16_t bits) { return _mm512_set1_epi16(bits); };
    const __m512i normals = (_mm512_slli_epi16(codes, 4) & all(0x07f0)) | all(0x3800);
    const __m512i subnormals = _mm512_zextsi128_si512(
        _mm_setr_epi16(0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860));
    const __mmask32 is_subnormal = _mm512_testn_epi16_mask(codes, all(0x78));
    return Ints(_mm512_mask_permutexvar_epi16(normals, is_subnormal, codes, subnormals) |
                (codes & all(INT16_MIN)));
  }
};

}  // namespace

// It has no kernel of its own for GGUF's blocks, and `path_for` gives it VNNI's.
const Path kAvx512Bf16 = {kPacked<Avx512Bf16>, Plain<Bits512>::kKernel, kFp8<Fp8OnBf16>, {},
                          Attend<Bits512>::kKernel};

}  // namespace anycard
