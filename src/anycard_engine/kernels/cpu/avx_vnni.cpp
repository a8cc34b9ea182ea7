// Intel's desktop CPUs since Alder Lake, which have VNNI and no AVX-512.
#include "attend.h"
#include "blocks.h"
#include "bytes.h"
#include "fp8.h"
#include "packed.h"
#include "plain.h"

namespace anycard {
namespace {

struct AvxVnni : OnBytes<Bits256> {
  static constexpr int kTokens = 6;

  template <class F>
  INLINE void add(Sums& sums, Ints codes, Ints inputs) {
    // GCC copies the sums around the intrinsic.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
  }

  INLINE void add_pairs(Ints& sums, Ints a, Ints b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  }
};

}  // namespace

const Path kAvxVnni = {kPacked<AvxVnni>, Plain<Bits256>::kKernel, kFp8<Fp8OnBytes<AvxVnni, 4>>,
                       kBlocks<AvxVnni>, Attend<Bits256>::kKernel};

}  // namespace anycard
