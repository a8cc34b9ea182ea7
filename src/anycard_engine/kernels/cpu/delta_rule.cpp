// A gated delta net over a prompt, a token at a time and in float32.
//
// With S the state of one head, each token does S ← e^g S, S ← S + β (v − S k) kᵀ, and gives S q.
#include <cmath>
#include <vector>

#include "rows.h"
#include "tensors.h"

namespace anycard {
namespace {

constexpr int kVectors = 4, kValues = 8 * kVectors;  // So many rows of a state stay in the first cache.

const char* row_of(const Tensor& x, int64_t token, int64_t head) {
  return static_cast<const char*>(x.const_data_ptr()) + (token * x.stride(0) + head * x.stride(1)) * x.element_size();
}

void read_with_length(const char* from, Float type, float length, float epsilon, std::vector<float>& to) {
  widen(from, type, to.size(), to.data());
  __m256 squares{};
  for (size_t at = 0; at < to.size(); at += 8) squares += load<__m256>(&to[at]) * load<__m256>(&to[at]);
  const float scale = length / std::sqrt(Bits256::sum(squares) + epsilon);
  for (size_t at = 0; at < to.size(); at += 8) store(&to[at], load<__m256>(&to[at]) * scale);
}

// `state` is [size, kValues], and `values` becomes the output.
void advance(float* state, int64_t size, const float* q, const float* k, float decay, float beta, float* values) {
  __m256 known[kVectors] = {}, change[kVectors], out[kVectors] = {};
  for (int64_t d = 0; d < size; ++d) {
    UNROLLED for (int v = 0; v < kVectors; ++v) known[v] += load<__m256>(state + d * kValues + 8 * v) * k[d];
  }
  UNROLLED for (int v = 0; v < kVectors; ++v) change[v] = (load<__m256>(values + 8 * v) - known[v] * decay) * beta;
  for (int64_t d = 0; d < size; ++d) {
    const float key = k[d], query = q[d];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const __m256 next = load<__m256>(state + d * kValues + 8 * v) * decay + change[v] * key;
      store(state + d * kValues + 8 * v, next);
      out[v] += next * query;
    }
  }
  UNROLLED for (int v = 0; v < kVectors; ++v) store(values + 8 * v, out[v]);
}

// The first three are [tokens, heads, size], and `g` and `beta` are [tokens, value heads].
// `states` is [slots, value heads, key size, value size], as vLLM's CPU kernels really store it.
Tensor delta_rule(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& g, const Tensor& beta,
                  const Tensor& states, at::IntArrayRef starts, at::IntArrayRef slots, double epsilon) {
  const int64_t heads = value.size(1), size = key.size(2), value_size = value.size(2), group = heads / key.size(1);
  TORCH_CHECK(query.sizes() == key.sizes() && heads % key.size(1) == 0 && size % 8 == 0 && value_size % kValues == 0);
  for (const Tensor& one : {query, key, value}) TORCH_CHECK(one.stride(2) == 1 && one.dtype() == value.dtype());
  TORCH_CHECK(states.sizes().slice(1).equals({heads, size, value_size}));
  TORCH_CHECK(starts.size() == slots.size() + 1 && starts.back() <= value.size(0));
  for (int64_t slot : slots) TORCH_CHECK(0 <= slot && slot < states.size(0));
  const Float type = type_of(value);
  const Tensor out = at::empty(value.sizes(), value.options());
  const auto gates = g.accessor<float, 2>(), betas = beta.accessor<float, 2>();
  auto stored = states.accessor<float, 4>();
  at::parallel_for(0, slots.size() * heads, 1, [&](int64_t first, int64_t last) {
    std::vector<float> q(size), k(size), values(value_size), state(value_size * size);
    const auto place = [&](int64_t row, int64_t d) { return (row / kValues * size + d) * kValues + row % kValues; };
    for (int64_t task = first; task < last; ++task) {
      // By head first, so that a long prompt beside short ones is still shared among the threads.
      const int64_t request = task % slots.size(), head = task / slots.size();
      auto own = stored[slots[request]][head];
      for (int64_t row = 0; row < value_size; ++row) {
        for (int64_t d = 0; d < size; ++d) state[place(row, d)] = own[d][row];
      }
      for (int64_t token = starts[request]; token < starts[request + 1]; ++token) {
        read_with_length(row_of(query, token, head / group), type, 1 / std::sqrt(float(size)), epsilon, q);
        read_with_length(row_of(key, token, head / group), type, 1, epsilon, k);
        widen(row_of(value, token, head), type, value_size, values.data());
        const float decay = std::exp(gates[token][head]);
        for (int64_t row = 0; row < value_size; row += kValues) {
          advance(&state[row * size], size, q.data(), k.data(), decay, betas[token][head], &values[row]);
        }
        narrow(values.data(), type, value_size, const_cast<char*>(row_of(out, token, head)));
      }
      for (int64_t row = 0; row < value_size; ++row) {
        for (int64_t d = 0; d < size; ++d) own[d][row] = state[place(row, d)];
      }
    }
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anycard_cpu, ops) {
  ops.def("delta_rule(Tensor query, Tensor key, Tensor value, Tensor g, Tensor beta, Tensor(a!) states,"
          " int[] starts, int[] slots, float epsilon) -> Tensor");
  ops.impl("delta_rule", at::kCPU, delta_rule);
}

}  // namespace anycard
