// The product with weights in one of GGUF's block encodings, whose layout kernels/blocks.py gives.
//
// It is tiled as packed.h is, and uses the same integer arithmetic `A`. A min is applied once for
// a whole sub-block, to the sum of its inputs.
#pragma once

#include "bytes.h"

namespace anycard {
namespace {

template <int Bits, int Parts, bool HasMins, bool HasTable = false>
struct BlockFormat {
  static constexpr int kLow = Bits >= 4 ? 4 : 2, kHigh = Bits - kLow;  // The widths of the planes.
  static constexpr int kParts = Parts;                                 // Sub-blocks in a block.
  static constexpr bool kHasMins = HasMins, kHasTable = HasTable;
  // To the arithmetic, a table's values are 8-bit codes, and the rest are small enough for 4.
  using Width = Format<Encoding::integer, HasTable ? 8 : 4>;
};

// What is subtracted from each code. Centring 5-bit codes that have a min keeps AVX2's sums within
// 16 bits. VNNI needs unsigned bytes, so there a table's values are 128 too large.
template <class A>
constexpr int middle_code(int bits, bool has_mins, bool has_table) {
  if (has_table) return A::kSumsInHalves ? 0 : 128;
  return has_mins && bits < 5 ? 0 : 1 << (bits - 1);
}

struct RoundedBlock {
  int32_t values[kBlock / 4];
  // These two have an entry for each sub-block.
  int32_t start[2];  // The middle code times the values' sum, negated.
  float sum[2];      // Of the inputs as they were rounded.
  float scale;
};

template <class A>
void prepare_blocks(const Matrix& matrix, Float, const float* inputs, char* blocks, int64_t stride) {
  const int middle = middle_code<A>(matrix.bits, matrix.kind.has_mins, matrix.kind.has_table);
  for (int64_t column = 0; column < matrix.columns; column += kBlock, blocks += stride) {
    auto& block = *reinterpret_cast<RoundedBlock*>(blocks);
    const auto [values, scale] = round_block(inputs + column);
    store(block.values, values);
    block.scale = scale;
    // Each 16-bit sum covers the values that one half of an AVX2 sum does.
    __m256i halves = _mm256_maddubs_epi16(_mm256_set1_epi8(1), values);
    UNROLLED for (int by : {1, 2, 4}) {
      if (by == 4 && matrix.kind.sub_block == 16) break;
      halves = _mm256_add_epi16(halves, __m256i(exchange(Eight(halves), by)));
    }
    const auto sums = Eight(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
    const Eight starts =
        A::kSumsInHalves ? Eight(_mm256_mullo_epi16(halves, _mm256_set1_epi16(-middle))) : sums * -middle;
    UNROLLED for (int part = 0; part < 2; ++part) {
      block.start[part] = starts[4 * part];
      block.sum[part] = scale * sums[4 * part];
    }
  }
}

// The field of `Width` bits that holds step `step` of a block, moved to bit `To` of each byte.
template <class Ints, int Width, int To>
INLINE Ints field(const char* plane, int step) {
  const Ints words = load<Ints>(plane + step * Width / 8 * kLine);
  const int from = step * Width % 8;
  return (from >= To ? words >> (from - To) : words << (To - from)) & (((1 << Width) - 1) << To) * 0x01010101;
}

// Computes `Vectors` of the tile's two vectors of rows, from number `first` on.
template <class A, class F, int Tokens, int Vectors = 2>
__attribute__((noinline)) void multiply_blocks(const Tile& tile, int first = 0) {
  using Ints = typename A::Ints;
  using Floats = typename A::Floats;
  constexpr int kRows = Vectors * A::kLanes, kSteps = kBlock / 4 / F::kParts, kHalves = F::kHasMins ? 2 : 1;
  constexpr int kMiddle = middle_code<A>(F::kLow + F::kHigh, F::kHasMins, F::kHasTable);
  constexpr int kSubBytes = F::kParts == 2 || F::kHasMins ? 2 : 1;
  constexpr bool kWidens = A::kSumsInHalves && !F::kHasTable;
  // Widening can multiply by the sub-scales for free, and a block's parts then share one scale.
  constexpr bool kJoinsParts = kWidens && F::kParts == 2 && !F::kHasMins;
  const __m128i low_half_twice = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
  const auto to_floats = [](Ints whole) { return __builtin_convertvector(whole, Floats); };
  const Matrix& matrix = tile.matrix;
  const int64_t panel = tile.first_row / kPanel + first, count = matrix.blocks();
  const int64_t word_bytes = kPanel * matrix.row_bytes(tile.type);
  const int64_t scale_bytes = kPanel * matrix.groups() * kHalves * 2, sub_bytes = kPanel * count * kSubBytes;
  // A tile's second vector of rows is the next panel, or the other half of this one.
  constexpr bool kIsWide = A::kLanes == kPanel;
  const int64_t second_words = kIsWide ? word_bytes : A::kLanes * 4;
  const int64_t second_scales = kIsWide ? scale_bytes : A::kLanes * 2;
  const int64_t second_subs = kIsWide ? sub_bytes : A::kLanes;
  const char* low = matrix.words + panel * word_bytes;
  const char* high = low + count * F::kLow * kLine;
  const char* group_scales = matrix.scales + panel * scale_bytes;
  const bool has_subs = F::kParts == 2 || matrix.sub_scales;
  const int8_t* subs = has_subs ? matrix.sub_scales + panel * sub_bytes : nullptr;
  const char* scales_ahead = group_scales + kRows / kPanel * scale_bytes;
  const int8_t* subs_ahead = has_subs ? subs + kRows / kPanel * sub_bytes : nullptr;
  constexpr int kLines = kRows * (F::kLow + F::kHigh) * 4 / kLine;  // Those that a block reads.
  // Two planes are read side by side, so the whole of the next panel is fetched in its own order.
  const char* ahead = Vectors == 1 ? low + (F::kHigh ? word_bytes : kNear) : tile.ahead;
  const int lines = Vectors == 1 ? kLines : tile.lines;
  const bool once = tile.is_read_once;
  const __m128i table = _mm_add_epi8(load<__m128i>(matrix.kind.table), _mm_set1_epi8(char(kMiddle)));
  auto* blocks = reinterpret_cast<const RoundedBlock*>(tile.blocks);
  auto* const end = blocks + count * Tokens;
  // A large tile's totals stay in memory, which leaves the registers to its sums.
  constexpr bool kIsSmall = 3 * Tokens <= A::kTokens;
  Floats in_registers[Tokens][2];
  auto* const totals = kIsSmall ? in_registers : reinterpret_cast<Floats(*)[2]>(tile.totals);
  UNROLLED for (int t = 0; t < Tokens; ++t) totals[t][0] = totals[t][1] = Floats{};

  for (; blocks < end; group_scales += kHalves * kPanel * 2) {
    Floats of_group[2][kHalves];  // The scale, and the min.
    UNROLLED for (int v = 0; v < Vectors; ++v) UNROLLED for (int half = 0; half < kHalves; ++half) {
      of_group[v][half] = A::floats(group_scales + v * second_scales + half * kPanel * 2, Float::float16);
    }
    UNROLLED for (int at = 0; at < kRows * kHalves * 2; at += kLine) _mm_prefetch(scales_ahead + at, _MM_HINT_T1);
    scales_ahead += kRows * kHalves * 2;
    for (int64_t left = matrix.group / kBlock; left && blocks < end; --left, blocks += Tokens) {
      fetch<kLines>(ahead, lines, once);
      Ints first_parts[Tokens][2];
      UNROLLED for (int part = 0; part < F::kParts; ++part) {
        Ints sums[Tokens][2];
        UNROLLED for (int t = 0; t < Tokens; ++t) {
          sums[t][0] = sums[t][1] = Ints{} + (kMiddle ? blocks[t].start[part] : 0);
        }
        UNROLLED for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
          Ints codes[2];
          UNROLLED for (int v = 0; v < Vectors; ++v) {
            codes[v] = field<Ints, F::kLow, 0>(low + v * second_words, step);
            if constexpr (F::kHigh) codes[v] |= field<Ints, F::kHigh, F::kLow>(high + v * second_words, step);
            if (F::kHasTable) codes[v] = A::look_up(table, codes[v]);
          }
          UNROLLED for (int t = 0; t < Tokens; ++t) {
            const Ints inputs = Ints{} + blocks[t].values[step];
            UNROLLED for (int v = 0; v < Vectors; ++v) A::template add<typename F::Width>(sums[t][v], codes[v], inputs);
          }
        }
        Floats scales[2], offsets[2];
        Ints widening[2];  // What each 16-bit half of a sum is multiplied by.
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          Floats scale = of_group[v][0], min = of_group[v][kHalves - 1];
          widening[v] = Ints{} + 0x00010001;
          if (has_subs) {
            const int8_t* own = subs + v * second_subs + part * kPanel;
            const Ints sub = A::signed_bytes(own);
            constexpr bool kInNibbles = F::kHasMins && F::kParts == 2;
            if (kJoinsParts) widening[v] = A::reorder(sub, low_half_twice);
            else scale *= to_floats(kInNibbles ? sub & 15 : sub);
            if (F::kHasMins) min *= to_floats(kInNibbles ? sub >> 4 & 15 : A::signed_bytes(own + kPanel));
          }
          scales[v] = scale;
          offsets[v] = kMiddle ? A::fma(scale, A::all(kMiddle), -min) : -min;
        }
        UNROLLED for (int t = 0; t < Tokens; ++t) {
          const Floats input_scale = A::all(blocks[t].scale), input_sum = A::all(blocks[t].sum[part]);
          UNROLLED for (int v = 0; v < Vectors; ++v) {
            Ints sum = kWidens ? A::pairs_dot(sums[t][v], widening[v]) : sums[t][v];
            if (kJoinsParts && part == 0) {
              first_parts[t][v] = sum;
              continue;
            }
            if (kJoinsParts) sum += first_parts[t][v];
            const Floats total = F::kHasMins ? A::fma(offsets[v], input_sum, totals[t][v]) : totals[t][v];
            totals[t][v] = A::fma(to_floats(sum), scales[v] * input_scale, total);
          }
        }
        if (!kIsSmall) asm volatile("" ::: "memory");
      }
      low += F::kLow * kLine;
      high += F::kHigh * kLine;
      if (has_subs) {
        _mm_prefetch(subs_ahead, _MM_HINT_T1);
        subs += kSubBytes * kPanel;
        subs_ahead += kSubBytes * kRows;
      }
    }
  }
  UNROLLED for (int t = 0; kIsSmall && t < Tokens; ++t) UNROLLED for (int v = 0; v < Vectors; ++v) {
    store(tile.totals + (2 * t + first + v) * A::kLanes, totals[t][v]);
  }
}

template <class A, class F, int Tokens = A::kTokens>
void blocks_for_tokens(const Tile& tile) {
  if constexpr (Tokens > 1) {
    if (tile.tokens < Tokens) return blocks_for_tokens<A, F, Tokens - 1>(tile);
  }
  if constexpr (kReadsPanelsInTurn<A, Tokens>) {
    for (int first : {0, 1}) multiply_blocks<A, F, 1, 1>(tile, first);
  } else {
    multiply_blocks<A, F, Tokens>(tile);
  }
}

// Types that differ only in having sub-scales, such as Q4_1 and Q4_K, share their code.
template <class A>
void choose_blocks(const Tile& tile) {
  const Blocks& kind = tile.matrix.kind;
  if (kind.has_table) {
    if (kind.sub_block == 16) return blocks_for_tokens<A, BlockFormat<4, 2, false, true>>(tile);
    return blocks_for_tokens<A, BlockFormat<4, 1, false, true>>(tile);
  }
  switch (tile.matrix.bits) {
    case 2: return blocks_for_tokens<A, BlockFormat<2, 2, true>>(tile);
    case 3: return blocks_for_tokens<A, BlockFormat<3, 2, false>>(tile);
    case 4: return blocks_for_tokens<A, BlockFormat<4, 1, true>>(tile);
    case 6: return blocks_for_tokens<A, BlockFormat<6, 2, false>>(tile);
  }
  if (kind.has_mins) return blocks_for_tokens<A, BlockFormat<5, 1, true>>(tile);
  blocks_for_tokens<A, BlockFormat<5, 1, false>>(tile);
}

template <class A>
constexpr Kernel kBlocks = {2 * A::kLanes, A::kTokens, sizeof(RoundedBlock), prepare_blocks<A>, choose_blocks<A>};

}  // namespace
}  // namespace anycard
