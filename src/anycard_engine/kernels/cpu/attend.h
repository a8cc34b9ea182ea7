// Attention of a few query rows over one span of vLLM's paged cache, summed in float32.
#pragma once

#include <cmath>

#include "vectors.h"

namespace anycard {
namespace {

template <class Width>
struct Attend {
  using Floats = typename Width::Floats;
  using Ints = typename Width::Ints;
  static constexpr int kLanes = Width::kLanes, kColumns = 2 * kLanes, kRows = kLanes / 2;
  // A step of a product reads this part of a cache line.
  static constexpr int kStepsInLine = kLine / (2 * kColumns);

  // Lines to fetch meanwhile, as quickly as the product reads its own.
  struct Ahead {
    const char* first;
    int64_t stride;
  };

  // sums[r] += Σ factors[r][k] × columns[k], for k from `first` to before `last`.
  template <Float Type, int Rows>
  INLINE void accumulate(Floats (&sums)[Rows][2], const float* factors, int64_t factors_stride,
                         const char* columns, int64_t stride, int first, int last, Ahead ahead) {
    for (int k = first; k < last; ++k) {
      _mm_prefetch(ahead.first + unsigned(k) / kStepsInLine * ahead.stride, _MM_HINT_T1);
      const char* const at = columns + k * stride;
      const Floats both[2] = {Width::floats(at, Type), Width::floats(at + 2 * kLanes, Type)};
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Floats factor = Width::all(factors[r * factors_stride + k]);
        UNROLLED for (int v = 0; v < 2; ++v) sums[r][v] = Width::fma(both[v], factor, sums[r][v]);
      }
    }
  }

  // Turns one row's logits into weights in place. Positions that it does not see get exactly zero.
  static void weigh(const Span& span, int row, float* logits, Partial& partial) {
    const int from = span.cache.first / kPositions * kPositions;
    const int to = (span.cache.last + kPositions - 1) / kPositions * kPositions;
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    const Floats hidden = Width::all(-INFINITY);
    Floats highest = hidden, total{};
    for (int at = from; at < to; at += kLanes) {
      const auto is_seen = (lanes + at >= span.first[row]) & (lanes + at < span.last[row]);
      const Floats seen = is_seen ? load<Floats>(logits + at) : hidden;
      highest = seen > highest ? seen : highest;
      store(logits + at, seen);
    }
    partial.highest = Width::highest(highest);
    const float shift = partial.highest == -INFINITY ? 0 : partial.highest;
    for (int at = from; at < to; at += kLanes) {
      const Floats distance = load<Floats>(logits + at) - shift;
      // Smaller weights add nothing, and their products could be subnormal, which is slow.
      const Floats weight = distance < -60 ? Floats{} : exponential<Width>(distance);
      total += weight;
      store(logits + at, weight);
    }
    partial.total = Width::sum(total);
  }

  template <Float Type, int Rows>
  static void run(const Span& span) {
    const int size = span.head_size;
    const Pages &cache = span.cache, &next = span.next;
    const int first_page = cache.first / kPositions, last_page = (cache.last - 1) / kPositions;
    alignas(kLine) float weights[Rows][kSpan];
    // The keys' product fetches this span's values, and theirs fetches the next span's keys.
    for (int page = first_page; page <= last_page; ++page) {
      for (int part = 0; part < kPositions / kColumns; ++part) {
        Floats sums[Rows][2] = {};
        const Ahead ahead{cache.values[page] + part * size * 2 * kColumns, kLine};
        accumulate<Type>(sums, span.queries, size, cache.keys[page] + part * 2 * kColumns,
                         span.key_stride, 0, size, ahead);
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < 2; ++v) {
          store(&weights[r][page * kPositions + part * kColumns + v * kLanes], sums[r][v]);
        }
      }
    }
    for (int row = 0; row < span.rows; ++row) weigh(span, row, weights[row], span.partials[row]);
    for (int column = 0; column < size; column += kColumns) {
      Floats sums[Rows][2] = {};
      for (int page = first_page; page <= last_page; ++page) {
        // The rest of a page may never have been written, and a NaN there would spread.
        const int first = page == first_page ? cache.first % kPositions : 0;
        const int last = page == last_page ? cache.last - page * kPositions : kPositions;
        const char* const keys = next.keys[page] ? next.keys[page] : cache.keys[page];
        accumulate<Type>(sums, &weights[0][page * kPositions], kSpan, cache.values[page] + 2 * column,
                         2 * size, first, last, {keys + column * span.key_stride, span.key_stride});
      }
      UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < 2; ++v) {
        store(span.outputs + r * size + column + v * kLanes, sums[r][v]);
      }
    }
  }

  // A count that is not a power of two runs as the next one, on queries that are zero.
  template <int Rows = kRows>
  static void choose(const Span& span) {
    if constexpr (Rows > 1) {
      if (span.rows <= Rows / 2) return choose<Rows / 2>(span);
    }
    if (span.type == Float::bfloat16) return run<Float::bfloat16, Rows>(span);
    run<Float::float16, Rows>(span);
  }

  static constexpr AttentionKernel kKernel = {kRows, choose<>};
};

}  // namespace
}  // namespace anycard
