// What lies between the products, each as one operator where eager torch takes four to sixteen.
#include <vector>

#include "rows.h"
#include "tensors.h"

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

// With a residual, `sum` gets the row that is then normalized.
Tensor normalize(const Tensor& x, const Tensor& weight, double epsilon, const Tensor& residual = {},
                 const Tensor& sum = {}) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(weight.numel() == width && weight.dtype() == x.dtype() && weight.is_contiguous());
  const Float type = type_of(x);
  const Tensor out = at::empty(x.sizes(), x.options());
  for_rows(x.numel() / width, width, [&](int64_t first, int64_t last) {
    Row weights{type, width}, row{type, width}, other{type, width};
    weights.read(weight, 0);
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
      row.write(out, offset);
      row.set(width, __m256{});  // A NaN in the padding would reach the next row.
    }
  });
  return out;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double epsilon) {
  return normalize(x.contiguous(), weight, epsilon);
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual,
                                        const Tensor& weight, double epsilon) {
  TORCH_CHECK(x.sizes() == residual.sizes() && x.dtype() == residual.dtype());
  const Tensor sum = at::empty(x.sizes(), x.options());
  return {normalize(x.contiguous(), weight, epsilon, residual.contiguous(), sum), sum};
}

// Within 3e-7 of it, for arguments that float32 can raise.
__m256 exponential(__m256 x) {
  x = _mm256_min_ps(_mm256_max_ps(x, Bits256::all(-87)), Bits256::all(88));
  const __m256 twos = _mm256_round_ps(x * 1.442695041f, _MM_FROUND_TO_NEAREST_INT);
  const __m256 rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts.
  __m256 series = Bits256::all(1 / 720.f);
  for (float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f}) series = series * rest + term;
  return series * __m256((Bits256::Ints(_mm256_cvtps_epi32(twos)) + 127) << 23);
}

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
      for (int64_t at = 0; at < width; at += 8) {
        gate.set(at, gate[at] / (1 + exponential(-gate[at])) * up[at]);
      }
      gate.write(out, offset);
    }
  });
  return out;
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

}  // namespace

TORCH_LIBRARY_FRAGMENT(anycard_cpu, ops) {
  ops.def("rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor");
  ops.def("add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)");
  ops.def("silu_and_mul(Tensor x) -> Tensor");
  ops.def("rotate(Tensor x, Tensor cos, Tensor sin) -> Tensor");
  ops.impl("rms_norm", at::kCPU, rms_norm);
  ops.impl("add_rms_norm", at::kCPU, add_rms_norm);
  ops.impl("silu_and_mul", at::kCPU, silu_and_mul);
  ops.impl("rotate", at::kCPU, rotate);
}

}  // namespace anycard
