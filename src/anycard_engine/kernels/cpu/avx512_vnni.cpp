// AMD since Zen 4, and Intel's servers since Cascade Lake.
#include "attend.h"
#include "blocks.h"
#include "bytes.h"
#include "fp8.h"
#include "packed.h"
#include "plain.h"

namespace anycard {
namespace {

struct Avx512Vnni : OnBytes<Bits512> {
  static constexpr int kTokens = 12;

  template <class F>
  INLINE void add(Sums& sums, Ints codes, Ints inputs) {
    // GCC copies the sums around the intrinsic.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  }

  INLINE void add_pairs(Ints& sums, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  }
};

}  // namespace

const Path kAvx512Vnni = {kPacked<Avx512Vnni>, Plain<Bits512>::kKernel,
                          kFp8<Fp8OnBytes<Avx512Vnni, 8>>, kBlocks<Avx512Vnni>, Attend<Bits512>::kKernel};

}  // namespace anycard
