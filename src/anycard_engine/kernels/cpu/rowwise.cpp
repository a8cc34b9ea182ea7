// What lies between the products, each as one operator where eager torch takes four to sixteen.
#include <numeric>
#include <vector>

#include "products.h"
#include "rows.h"

namespace anycard {
namespace {

constexpr int64_t kValuesForAThread = 1 << 14;

// Float32 room for one row, padded with zeros to whole vectors.
struct Row {
  const Float type;
  const int64_t count;
  std::vector<float> values = std::vector<float>(count + 8);

  // Offsets count values.
  void read(const Tensor& from, int64_t offset) {
    const auto* bytes = static_cast<const char*>(from.const_data_ptr());
    widen(bytes + offset * size_of(type), type, count, values.data());
  }
  void write(const Tensor& to, int64_t offset) const {
    narrow(values.data(), type, count, static_cast<char*>(to.data_ptr()) + offset * size_of(type));
  }
  __m256 operator[](int64_t at) const { return load<__m256>(&values[at]); }
  void set(int64_t at, __m256 vector) { store(&values[at], vector); }
};

template <class Work>
void for_rows(int64_t rows, int64_t width, const Work& work) {
  at::parallel_for(0, rows, std::max<int64_t>(kValuesForAThread / width, 1), work);
}

__m256 silu(__m256 x) {
  const __m256 within = _mm256_min_ps(_mm256_max_ps(-x, Bits256::all(-87)), Bits256::all(88));
  return x / (1 + exponential<Bits256>(within));
}

struct Extras {
  float offset = 0;      // It is added to each weight.
  Tensor residual, sum;  // With a residual, `sum` gets the row that is then normalized.
  Tensor gate;           // Its SiLU multiplies the result.
};

Tensor normalize(const Tensor& x, const Tensor& weight, double epsilon, const Extras& extras) {
  const auto& [weight_offset, residual, sum, gate] = extras;
  const int64_t width = x.size(-1);
  TORCH_CHECK(weight.numel() == width && weight.is_contiguous());
  const Float type = type_of(x);
  const Tensor out = at::empty(x.sizes(), x.options());
  for_rows(x.numel() / width, width, [&](int64_t first, int64_t last) {
    Row weights{type_of(weight), width}, row{type, width}, other{type, width};
    weights.read(weight, 0);
    for (int64_t at = 0; weight_offset && at < width; at += 8) weights.set(at, weights[at] + weight_offset);
    for (int64_t offset = first * width; offset < last * width; offset += width) {
      row.read(x, offset);
      if (residual.defined()) {
        other.read(residual, offset);
        for (int64_t at = 0; at < width; at += 8) row.set(at, row[at] + other[at]);
        row.write(sum, offset);
      }
      __m256 squares{};
      for (int64_t at = 0; at < width; at += 8) squares += row[at] * row[at];
      const float scale = 1 / std::sqrt(Bits256::sum(squares) / width + float(epsilon));
      for (int64_t at = 0; at < width; at += 8) row.set(at, row[at] * scale * weights[at]);
      if (gate.defined()) {
        other.read(gate, offset);
        for (int64_t at = 0; at < width; at += 8) row.set(at, row[at] * silu(other[at]));
      }
      row.write(out, offset);
      row.set(width, __m256{});  // A NaN in the padding would reach the next row.
    }
  });
  return out;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double epsilon, double offset) {
  return normalize(x.contiguous(), weight, epsilon, {.offset = float(offset)});
}

Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, double epsilon) {
  TORCH_CHECK(x.sizes() == gate.sizes() && x.dtype() == gate.dtype());
  return normalize(x.contiguous(), weight, epsilon, {.gate = gate.contiguous()});
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual,
                                        const Tensor& weight, double epsilon, double offset) {
  TORCH_CHECK(x.sizes() == residual.sizes() && x.dtype() == residual.dtype());
  const Tensor sum = at::empty(x.sizes(), x.options());
  return {normalize(x.contiguous(), weight, epsilon, {float(offset), residual.contiguous(), sum}), sum};
}

// Transformers' rotary embedding, of [1, heads, tokens, size] by angles of [1, tokens, size].
// The result lies token by token, as attention wants it.
Tensor rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  const int64_t heads = x.size(1), tokens = x.size(2), size = x.size(3), half = size / 2;
  TORCH_CHECK(x.dim() == 4 && x.size(0) == 1 && x.stride(3) == 1 && size && size % 16 == 0);
  for (const Tensor& angles : {cosines, sines}) {
    TORCH_CHECK(angles.sizes().equals({1, tokens, size}) && angles.stride(2) == 1 &&
                angles.dtype() == x.dtype());
  }
  const Float type = type_of(x);
  const Tensor out = at::empty({1, tokens, heads, size}, x.options());
  for_rows(tokens, heads * size, [&](int64_t first, int64_t last) {
    Row cos{type, size}, sin{type, size}, row{type, size};
    for (int64_t token = first; token < last; ++token) {
      cos.read(cosines, token * cosines.stride(1));
      sin.read(sines, token * sines.stride(1));
      for (int64_t head = 0; head < heads; ++head) {
        row.read(x, head * x.stride(1) + token * x.stride(2));
        for (int64_t at = 0; at < half; at += 8) {
          const __m256 low = row[at], high = row[at + half];
          row.set(at, low * cos[at] - high * sin[at]);
          row.set(at + half, high * cos[at + half] + low * sin[at + half]);
        }
        row.write(out, (token * heads + head) * size);
      }
    }
  });
  return out.transpose(1, 2);
}

// A layer of SwiGLU experts, from the router's choices to the weighted sum of their outputs.
Tensor mixture(const Tensor& x, const Tensor& weights, const Tensor& ids, const Tensor& gate_up,
               const Tensor& down, int64_t inner, std::string_view path) {
  TORCH_CHECK(x.dim() == 2 && ids.dim() == 2 && ids.size(0) == x.size(0) && weights.sizes() == ids.sizes());
  const int64_t width = x.size(1), chosen = ids.size(1);
  const Tensor wide_ids = ids.to(at::kLong);
  const Tensor hidden = silu_and_mul(experts(x, wide_ids, gate_up, 2 * inner, path));
  const Tensor pairs = experts(hidden, wide_ids, down, width, path), out = at::empty(x.sizes(), x.options());
  const Tensor factors = weights.to(at::kFloat).contiguous();
  for_rows(x.size(0), chosen * width, [&](int64_t first, int64_t last) {
    Row row{type_of(x), width}, sum{type_of(x), width};
    for (int64_t token = first; token < last; ++token) {
      std::ranges::fill(sum.values, 0);
      for (int64_t pair = token * chosen; pair < (token + 1) * chosen; ++pair) {
        row.read(pairs, pair * width);
        const float factor = factors.const_data_ptr<float>()[pair];
        for (int64_t at = 0; at < width; at += 8) sum.set(at, sum[at] + row[at] * factor);
      }
      sum.write(out, token * width);
    }
  });
  return out;
}

// Each token's `chosen` highest logits, with the softmax of those alone or of all. Of two equal
// logits, the first wins.
std::tuple<Tensor, Tensor> route(const Tensor& input, int64_t chosen, bool renormalize) {
  const Tensor logits = input.contiguous();
  const int64_t tokens = logits.size(0), count = logits.size(1);
  TORCH_CHECK(logits.dim() == 2 && 0 < chosen && chosen <= count);
  const Tensor weights = at::empty({tokens, chosen}, at::kFloat), ids = at::empty({tokens, chosen}, at::kInt);
  for_rows(tokens, count * chosen, [&](int64_t first, int64_t last) {
    Row row{type_of(logits), count};
    std::vector<int64_t> order(count);
    for (int64_t token = first; token < last; ++token) {
      row.read(logits, token * count);
      const std::vector<float>& values = row.values;
      // A NaN sorts first, so that it reaches the output.
      const auto rank = [&](int64_t id) { return std::pair(std::isnan(values[id]) ? -INFINITY : -values[id], id); };
      std::iota(order.begin(), order.end(), 0);
      std::ranges::partial_sort(order, order.begin() + chosen, {}, rank);
      const auto odds = [&](int64_t place) { return std::exp(values[order[place]] - values[order[0]]); };
      float total = 0;
      for (int64_t place = 0; place < (renormalize ? chosen : count); ++place) total += odds(place);
      for (int64_t place = 0; place < chosen; ++place) {
        static_cast<int32_t*>(ids.data_ptr())[token * chosen + place] = order[place];
        static_cast<float*>(weights.data_ptr())[token * chosen + place] = odds(place) / total;
      }
    }
  });
  return {weights, ids};
}

}  // namespace

Tensor silu_and_mul(const Tensor& input) {
  const Tensor x = input.contiguous();
  TORCH_CHECK(x.size(-1) && x.size(-1) % 2 == 0);
  at::DimVector shape(x.sizes());
  const int64_t width = shape.back() /= 2;
  const Float type = type_of(x);
  const Tensor out = at::empty(shape, x.options());
  for_rows(out.numel() / width, width, [&](int64_t first, int64_t last) {
    Row gate{type, width}, up{type, width};
    for (int64_t offset = first * width; offset < last * width; offset += width) {
      gate.read(x, 2 * offset);
      up.read(x, 2 * offset + width);
      for (int64_t at = 0; at < width; at += 8) gate.set(at, silu(gate[at]) * up[at]);
      gate.write(out, offset);
    }
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(anycard_cpu, ops) {
  ops.def("rms_norm(Tensor x, Tensor weight, float epsilon, float offset=0) -> Tensor");
  ops.def("gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float epsilon) -> Tensor");
  ops.def("add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon, float offset=0)"
          " -> (Tensor, Tensor)");
  ops.def("silu_and_mul(Tensor x) -> Tensor");
  ops.def("rotate(Tensor x, Tensor cos, Tensor sin) -> Tensor");
  ops.def("mixture(Tensor x, Tensor weights, Tensor ids, Tensor gate_up, Tensor down, int inner, str path)"
          " -> Tensor");
  ops.def("route(Tensor logits, int chosen, bool renormalize) -> (Tensor, Tensor)");
  ops.impl("mixture", at::kCPU, mixture);
  ops.impl("route", at::kCPU, route);
  ops.impl("rms_norm", at::kCPU, rms_norm);
  ops.impl("gated_rms_norm", at::kCPU, gated_rms_norm);
  ops.impl("add_rms_norm", at::kCPU, add_rms_norm);
  ops.impl("silu_and_mul", at::kCPU, silu_and_mul);
  ops.impl("rotate", at::kCPU, rotate);
}

}  // namespace anycard
