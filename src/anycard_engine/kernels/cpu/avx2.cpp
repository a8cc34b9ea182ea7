// Every x86 CPU that the engine runs on.
#include "bytes.h"
#include "packed.h"
#include "plain.h"

namespace anycard {
namespace {

// Without VNNI, bytes multiply into 16 bits. A block of 4-bit codes cannot overflow those.
struct Avx2 : OnBytes<Bits256> {
  static constexpr int kTokens = 4;

  template <int Bits>
  INLINE Ints unpack(Ints words, int step) {
    return Bits == 8 ? words ^ int32_t(0x80808080) : OnBytes::unpack<4>(words, step);
  }

  template <int Bits, bool HasZeros>
  INLINE Sums begin(const Block&, Ints) {
    return Sums{};
  }

  template <int Bits>
  INLINE void add(Sums& sums, Ints codes, Ints inputs) {
    const __m256i weights = __m256i(codes), values = __m256i(inputs);
    if (Bits == 4) {
      sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(weights, values)));
    } else {  // Centred on zero, with the sign moved to the input, a pair cannot saturate.
      sums += widen(Ints(
          _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights))));
    }
    asm("" : "+x"(sums));  // Left free, the compiler adds as a tree and runs out of registers.
  }

  template <int Bits, bool HasZeros>
  INLINE Floats finish(Sums sums, const Block& block, Ints zeros) {
    sums = Bits == 4 ? widen(sums) + block.start : sums + kAnchorBits;
    if (HasZeros) sums += pairs_dot(zeros, Ints{} + block.minus_sum);
    return OnBytes::finish<Bits, HasZeros>(sums, block, zeros);
  }

  INLINE Ints widen(Ints pairs) { return pairs_dot(pairs, Ints{} + 0x00010001); }
};

}  // namespace

const Path kAvx2 = {packed_kernel<Avx2>(), Plain<Bits256>::kKernel};

}  // namespace anycard
