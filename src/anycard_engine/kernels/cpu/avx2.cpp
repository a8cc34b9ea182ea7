// Every x86 CPU that the engine runs on.
#include "attend.h"
#include "blocks.h"
#include "bytes.h"
#include "fp8.h"
#include "packed.h"
#include "plain.h"

namespace anycard {
namespace {

// Without VNNI, bytes multiply into 16 bits. A block of 4-bit codes cannot overflow those.
// FP4's sums may wrap on the way, but they begin at their starts and so end within range.
struct Avx2 : OnBytes<Bits256> {
  static constexpr int kTokens = 4;
  static constexpr bool kSumsInHalves = true;

  INLINE void prepare(const float* inputs, const Matrix& matrix, Block& block) {
    prepare_in_halves(inputs, matrix, block);
  }

  template <class F>
  INLINE Ints unpack(const char* line, int half, int step) {
    const Ints codes = OnBytes::unpack<F>(line, half, step);
    return F::kBits == 8 ? codes ^ int32_t(0x80808080) : codes;
  }

  template <class F>
  INLINE Sums begin(const Block& block, Ints zeros, int part) {
    return F::kIsFp4 ? OnBytes::begin<F>(block, zeros, part) : Sums{};
  }

  template <class F>
  INLINE void add(Sums& sums, Ints codes, Ints inputs) {
    const __m256i weights = __m256i(codes), values = __m256i(inputs);
    if (F::kBits == 4) {
      sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(weights, values)));
    } else {  // Centred on zero, with the sign moved to the input, a pair cannot saturate.
      sums += widen(Ints(
          _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights))));
    }
    asm("" : "+x"(sums));  // Left free, the compiler adds as a tree and runs out of registers.
  }

  template <class F>
  INLINE Floats finish(Sums sums, const Block& block, Ints zeros) {
    if (F::kBits == 4) sums = widen(sums);
    sums += F::kBits == 4 && !F::kIsFp4 ? block.start : kAnchorBits;
    if (F::kHasZeros) sums += pairs_dot(zeros, Ints{} + block.minus_sum);
    return OnBytes::finish<F>(sums, block, zeros);
  }

  INLINE void add_pairs(Ints& sums, Ints a, Ints b) {
    sums += pairs_dot(a, b);
    asm("" : "+x"(sums));
  }

  INLINE Ints widen(Ints pairs) { return pairs_dot(pairs, Ints{} + 0x00010001); }
};

}  // namespace

const Path kAvx2 = {kPacked<Avx2>, Plain<Bits256>::kKernel, kFp8<Fp8OnBytes<Avx2, 4>>, kBlocks<Avx2>,
                    Attend<Bits256>::kKernel};

}  // namespace anycard
