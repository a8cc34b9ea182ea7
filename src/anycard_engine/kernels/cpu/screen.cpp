// Bounds every logit from an 8-bit copy of the head, and computes only the highest in 16 bits.
// Top-k, which reads those, is here too.
//
// With w a row, q its copy, x the input and y the input as the kernel rounds it,
// w·x = q·y + (w − q)·x + q·(x − y), which is at most q·y + |w − q||x| + |q||x − y|.
#include <ATen/ops/zeros.h>

#include <queue>

#include "products.h"
#include "rows.h"

namespace anycard {
namespace {

constexpr int64_t kGroup = 256;
constexpr float kSafety = 1.001f;  // For the rounding of the bounds themselves.
// An estimate is off by far less than its bound. A row that this misses costs time, and no more.
constexpr float kLikelyError = 0.15f;

__m256 magnitude(__m256 values) { return __m256(Bits256::Ints(values) & INT32_MAX); }

float largest_magnitude(const float* values, int64_t count) {
  __m256 most{};
  for (int64_t at = 0; at < count; at += 8) most = _mm256_max_ps(most, magnitude(load<__m256>(values + at)));
  return Bits256::highest(most);
}

// The copy's words and scales in panels, and for each row the factors of |x| and of |x − y|.
std::tuple<Tensor, Tensor, Tensor> copy_of(const Tensor& weight) {
  TORCH_CHECK(weight.dim() == 2 && weight.is_contiguous() && weight.size(1) % kBlock == 0);
  const int64_t rows = weight.size(0), columns = weight.size(1), groups = (columns + kGroup - 1) / kGroup;
  const int64_t padded = (rows + kMostRows - 1) / kMostRows * kMostRows, panels = padded / kPanel;
  const Float type = type_of(weight);
  const Tensor words = at::empty({panels, columns / 4, kPanel}, at::kInt);
  const Tensor scales = at::empty({panels, groups, kPanel}, at::kFloat);
  const Tensor factors = at::empty({2, padded}, at::kFloat);
  at::parallel_for(0, padded, kMostRows, [&](int64_t first, int64_t last) {
    std::vector<float> row(columns);
    for (int64_t r = first; r < last; ++r) {
      const auto* stored = static_cast<const char*>(weight.const_data_ptr());
      widen(stored + std::min(r, rows - 1) * columns * size_of(type), type, columns, row.data());
      auto* word = static_cast<int32_t*>(words.data_ptr()) + r / kPanel * columns / 4 * kPanel + r % kPanel;
      auto* scale_of = static_cast<float*>(scales.data_ptr()) + r / kPanel * groups * kPanel + r % kPanel;
      __m256 errors{}, squares{};
      for (int64_t start = 0; start < columns; start += kGroup, scale_of += kPanel) {
        const int64_t count = std::min(kGroup, columns - start);
        const float scale = *scale_of = largest_magnitude(&row[start], count) / 127;
        const float inverse = scale > 1e-35f ? 1 / scale : 0;
        for (int64_t at = start; at < start + count; at += 8, word += 2 * kPanel) {
          const __m256 values = load<__m256>(&row[at]);
          const __m256i codes = _mm256_cvtps_epi32(values * inverse);
          const __m256 kept = _mm256_cvtepi32_ps(codes) * scale;
          errors += (values - kept) * (values - kept);
          squares += kept * kept;
          const __m256i halves = _mm256_packs_epi32(codes, codes);
          const auto bytes = Bits256::Words(_mm256_packs_epi16(halves, halves)) ^ 0x80808080;
          word[0] = bytes[0];
          word[kPanel] = bytes[4];
        }
      }
      // Both the copy's product and the exact one are summed in float32.
      const float norm = std::sqrt(Bits256::sum(squares)), summing = columns * 0x1p-22f * norm;
      auto* const factor = static_cast<float*>(factors.data_ptr());
      factor[r] = (std::sqrt(Bits256::sum(errors)) + summing) * kSafety;
      factor[padded + r] = norm * kSafety;
    }
  });
  return {words, scales, factors};
}

// |x|, and a bound of |x − y|: the kernel moves an input by at most half of its block's step.
std::pair<float, float> norms_of(const float* x, int64_t columns) {
  __m256 squares{};
  for (int64_t at = 0; at < columns; at += 8) squares += load<__m256>(x + at) * load<__m256>(x + at);
  float moved = 0;
  for (int64_t at = 0; at < columns; at += kBlock) {
    const float half_step = largest_magnitude(x + at, kBlock) / 254;
    moved += kBlock * half_step * half_step;
  }
  return {std::sqrt(Bits256::sum(squares)), std::sqrt(moved) * kSafety};
}

// The `rank`-th highest of the first `rows` values, and its row.
std::pair<float, int64_t> value_at_rank(const float* values, int64_t rows, int64_t rank) {
  using Entry = std::pair<float, int64_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> best;
  for (int64_t left = rank; left; --left) best.emplace(-INFINITY, 0);
  for (int64_t at = 0; at < rows; at += 8) {
    if (at + 8 <= rows && !_mm256_movemask_ps(__m256(load<__m256>(values + at) > best.top().first))) continue;
    for (int64_t row = at; row < std::min(at + 8, rows); ++row) {
      if (!(values[row] > best.top().first)) continue;
      best.pop();
      best.emplace(values[row], row);
    }
  }
  return best.top();
}

// Each row's logit or an upper bound of it, and which of the rows are logits. Those are, in all
// likelihood, at least each token's `keep` highest among the first `vocabulary` rows.
std::tuple<Tensor, Tensor> screened(const Tensor& input, const Tensor& head, const Tensor& copy,
                                    const Tensor& factors, int64_t vocabulary, int64_t keep,
                                    std::string_view path) {
  const Tensor x = input.contiguous(), wide = x.to(at::kFloat);
  Matrix chosen = matrices_of(head).front();
  const int64_t rows = chosen.rows, padded = factors.size(1), tokens = x.size(0);
  TORCH_CHECK(x.dim() == 2 && 0 < keep && vocabulary <= rows && rows <= padded);
  const Float type = type_of(x);
  const Tensor estimates = side_by_side(wide, matrices_of(copy), padded, path);
  const Tensor logits = at::empty({tokens, rows}, x.options()), exact = at::zeros({padded}, at::kBool);
  char* const out = static_cast<char*>(logits.data_ptr());
  auto* const is_exact = static_cast<bool*>(exact.data_ptr());
  const float *const errors = factors.const_data_ptr<float>(), *const norms = errors + padded;
  at::parallel_for(0, tokens, 1, [&](int64_t first, int64_t last) {
    for (int64_t token = first; token < last; ++token) {
      float* const bounds = static_cast<float*>(estimates.data_ptr()) + token * padded;
      const auto [length, moved] = norms_of(wide.const_data_ptr<float>() + token * x.size(1), x.size(1));
      const int64_t pivot = value_at_rank(bounds, vocabulary, keep).second;
      // The last term leaves a gap that rounding to 16 bits cannot close.
      const float least = bounds[pivot] - kLikelyError * (errors[pivot] * length + norms[pivot] * moved) -
                          std::abs(bounds[pivot]) / 64;
      for (int64_t at = 0; at < padded; at += 8) {
        const __m256 slack = load<__m256>(errors + at) * length + load<__m256>(norms + at) * moved;
        const __m256 bound = load<__m256>(bounds + at) + slack;
        store(bounds + at, bound);
        // Asked this way round, a NaN makes a candidate too.
        for (unsigned lanes = _mm256_movemask_ps(__m256(bound < least)) ^ 255; lanes; lanes &= lanes - 1) {
          std::atomic_ref(is_exact[at + __builtin_ctz(lanes)]).store(true, std::memory_order_relaxed);
        }
      }
      narrow(bounds, type, rows, out + token * rows * size_of(type));
    }
  });
  std::vector<int32_t> candidates;
  for (bool* at = is_exact; (at = static_cast<bool*>(std::memchr(at, 1, is_exact + rows - at))); ++at) {
    candidates.push_back(at - is_exact);
  }
  chosen.row_list = candidates.data();
  chosen.rows = candidates.size();
  const Tensor values = side_by_side(x, {&chosen, 1}, chosen.rows, path);
  const auto* value = static_cast<const char*>(values.const_data_ptr());
  for (int64_t token = 0; token < tokens; ++token) {
    for (int32_t row : candidates) {
      std::memcpy(out + (token * rows + row) * size_of(type), value, size_of(type));
      value += size_of(type);
    }
  }
  return {logits, exact};
}

// Whether, for each token, `needed` exact rows are above every bound. If a sampler has masked all
// the bounds, one is enough.
bool exact_rows_lead(const Tensor& scores, const Tensor& exact, at::IntArrayRef needed) {
  const int64_t rows = scores.size(1);
  TORCH_CHECK(scores.dim() == 2 && scores.stride(1) == 1 && scores.size(0) == std::ssize(needed) && rows <= exact.numel());
  const bool* const is_exact = exact.const_data_ptr<bool>();
  std::vector<float> values(rows + 8, -INFINITY), leaders;
  for (int64_t token = 0; token < scores.size(0); ++token) {
    const auto* bytes = static_cast<const char*>(scores.const_data_ptr());
    widen(bytes + token * scores.stride(0) * scores.element_size(), type_of(scores), rows, values.data());
    leaders.clear();
    for (const bool* at = is_exact; (at = static_cast<const bool*>(std::memchr(at, 1, is_exact + rows - at))); ++at) {
      leaders.push_back(std::exchange(values[at - is_exact], -INFINITY));
    }
    __m256 most = Bits256::all(-INFINITY);
    Bits256::Ints has_nan{};
    for (int64_t at = 0; at < rows; at += 8) {
      const __m256 some = load<__m256>(&values[at]);
      most = _mm256_max_ps(most, some);
      has_nan |= some != some;
    }
    const float highest = Bits256::highest(most);
    const int64_t above = std::ranges::count_if(leaders, [&](float one) { return one > highest; });
    if (_mm256_movemask_ps(__m256(has_nan)) || above < (highest == -INFINITY ? 1 : needed[token])) return false;
  }
  return true;
}

// Masks all but each row's `k` highest logits and their ties, and then the tail beyond `p`.
// A row whose k is its whole length is left as it is.
void keep_top_k(const Tensor& logits, const Tensor& given_k, const std::optional<Tensor>& given_p) {
  const int64_t tokens = logits.size(0), rows = logits.size(1);
  const Tensor k = given_k.to(at::kLong).contiguous(), p = given_p ? given_p->contiguous() : Tensor();
  TORCH_CHECK(logits.dim() == 2 && logits.is_contiguous() && k.numel() == tokens && (!given_p || p.numel() == tokens));
  at::parallel_for(0, tokens, 1, [&](int64_t first, int64_t last) {
    for (int64_t token = first; token < last; ++token) {
      const int64_t count = k.const_data_ptr<int64_t>()[token];
      if (count < 1 || count >= rows) continue;
      float* const values = logits.mutable_data_ptr<float>() + token * rows;
      const float least = value_at_rank(values, rows, count).first;
      std::vector<int64_t> kept;
      for (int64_t row = 0; row < rows; ++row) {
        if (values[row] < least) values[row] = -INFINITY;
        else if (values[row] > -INFINITY) kept.push_back(row);
      }
      const float share = given_p ? p.const_data_ptr<float>()[token] : 1;
      if (share >= 1 || kept.empty()) continue;
      std::ranges::stable_sort(kept, std::greater(), [&](int64_t row) { return values[row]; });
      const double highest = values[kept.front()];
      double total = 0, tail = 0;
      for (int64_t row : kept) total += std::exp(values[row] - highest);
      for (; kept.size() > 1; kept.pop_back()) {
        tail += std::exp(values[kept.back()] - highest);
        if (!(tail <= (1 - double(share)) * total)) break;
        values[kept.back()] = -INFINITY;
      }
    }
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anycard_cpu, ops) {
  ops.def("screen_copy(Tensor weight) -> (Tensor, Tensor, Tensor)");
  ops.def("screened(Tensor x, Tensor head, Tensor copy, Tensor factors, int vocabulary, int keep, str path)"
          " -> (Tensor, Tensor)");
  ops.def("exact_rows_lead(Tensor scores, Tensor exact, int[] needed) -> bool");
  ops.def("keep_top_k(Tensor(a!) logits, Tensor k, Tensor? p) -> ()");
  ops.impl("keep_top_k", at::kCPU, keep_top_k);
  ops.impl("screen_copy", at::kCPU, copy_of);
  ops.impl("screened", at::kCPU, screened);
  ops.impl("exact_rows_lead", at::kCPU, exact_rows_lead);
}

}  // namespace anycard
