// The products as torch operators. packed.py is their one caller, and makes their tables.
#include <omp.h>

#include <cstring>

#include "products.h"
#include "schedule.h"

namespace anycard {
namespace {

struct Choice {
  const char* name;
  const Path& path;
  bool runs_here;
};

// Fastest first.
const std::array<Choice, 4>& choices() {
  // This is x86-64-v4, a name that the g++ 11 of some GPU images does not know here.
  static const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                             __builtin_cpu_supports("avx512cd");
  static const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  static const std::array<Choice, 4> all = {{
      {"avx512-vnni", kAvx512Vnni, vnni},
      {"avx-vnni", kAvxVnni, __builtin_cpu_supports("avxvnni") != 0},
      {"avx2", kAvx2, true},
      {"avx512-bf16", kAvx512Bf16, vnni && __builtin_cpu_supports("avx512bf16")},
  }};
  return all;
}

std::vector<std::string> paths() {
  std::vector<std::string> names;
  for (const Choice& choice : choices()) {
    if (choice.runs_here) names.emplace_back(choice.name);
  }
  return names;
}

int64_t use_threads(int64_t count) {
  const int before = at::get_num_threads();  // Its first call on a thread sets torch's own number.
  omp_set_num_threads(count);
  return before;
}

// A path's kernels, as they suit this CPU's maker.
Path path_for(std::string_view name, Float type) {
  static const bool is_amd = __builtin_cpu_is("amd"), has_bf16 = __builtin_cpu_supports("avx512bf16");
  const Path& named = path_named(name);
  Path path = named;
  // Of AMD's CPUs, Zen 5 is the first with this instruction, and the one on which the hint is
  // known to pay. On Intel's, a hinted line skips the second-level cache.
  path.hints_single_reads = is_amd && __builtin_cpu_supports("avx512vp2intersect");
  if (&named == &kAvx512Bf16) path.blocks = kAvx512Vnni.blocks;
  if (&named != &kAvx512Vnni || !is_amd) return path;
  // AMD unpacks codes on units that the products leave idle, but stores slowly. So it is better
  // off with tiles whose totals stay in registers.
  path.packed.tokens = kSmallTile;
  // FP8 takes half as many multiplications in bfloat16 as in integers, each just as fast on AMD.
  if (type == Float::bfloat16 && has_bf16) path.fp8 = kAvx512Bf16.fp8;
  return path;
}

void check_fit(const Matrix& matrix, const Tensor& x, int64_t outputs) {
  TORCH_CHECK(x.size(-1) == matrix.inputs, "the layer takes ", matrix.inputs, " inputs, not ",
              x.size(-1));
  TORCH_CHECK(matrix.first_output + matrix.rows <= outputs);
}

Token token(const Tensor& x, int64_t input, const Tensor& out, int64_t output) {
  return {static_cast<const char*>(x.const_data_ptr()) + input * x.size(-1) * x.element_size(),
          static_cast<char*>(out.data_ptr()) + output * out.size(-1) * out.element_size()};
}

Tensor linear(const Tensor& input, const Tensor& table, int64_t outputs, std::string_view path) {
  return side_by_side(input, matrices_of(table), outputs, path);
}

}  // namespace

const Path& path_named(std::string_view name) {
  for (const Choice& choice : choices()) {
    if (choice.runs_here && name == choice.name) return choice.path;
  }
  TORCH_CHECK(false, "this CPU has no path called ", name);
}

std::span<const Matrix> matrices_of(const Tensor& table) {
  TORCH_CHECK(table.is_contiguous() && table.size(-1) * sizeof(int64_t) == sizeof(Matrix));
  const auto* first = reinterpret_cast<const Matrix*>(table.const_data_ptr<int64_t>());
  return {first, table.nbytes() / sizeof(Matrix)};
}

Tensor side_by_side(const Tensor& input, std::span<const Matrix> matrices, int64_t outputs,
                    std::string_view path) {
  const Tensor x = input.contiguous();
  at::DimVector shape(x.sizes());
  shape.back() = outputs;
  const Tensor out = at::empty(shape, x.options());
  std::vector<Token> tokens(x.numel() / x.size(-1));
  for (int64_t at = 0; at < std::ssize(tokens); ++at) tokens[at] = token(x, at, out, at);
  std::vector<Product> products;
  for (const Matrix& matrix : matrices) {
    check_fit(matrix, x, outputs);
    products.push_back({&matrix, tokens});
  }
  multiply(path_for(path, type_of(x)), type_of(x), products, at::get_num_threads());
  return out;
}

Tensor experts(const Tensor& input, const Tensor& chosen, const Tensor& table, int64_t outputs,
               std::string_view path) {
  const Tensor x = input.contiguous(), ids = chosen.to(at::kLong).contiguous();
  const int64_t pairs = ids.numel();
  const Tensor out = at::empty({pairs, outputs}, x.options());
  if (!pairs) return out;
  TORCH_CHECK(x.dim() == 2 && x.size(0) && pairs % x.size(0) == 0 && table.dim() == 3);
  const int64_t count = table.size(0), each = table.size(1);
  std::vector<std::vector<Token>> tokens(count);
  const int64_t* id = ids.const_data_ptr<int64_t>();
  for (int64_t pair = 0; pair < pairs; ++pair) {
    TORCH_CHECK(id[pair] < count, "there is no expert ", id[pair]);
    const Token one = token(x, pair / (pairs / x.size(0)), out, pair);
    if (id[pair] >= 0) tokens[id[pair]].push_back(one);
    else std::memset(one.outputs, 0, outputs * out.element_size());
  }
  std::vector<Product> products;
  const auto matrices = matrices_of(table);
  for (int64_t expert = 0; expert < count; ++expert) {
    if (tokens[expert].empty()) continue;
    const Matrix& last = matrices[(expert + 1) * each - 1];
    TORCH_CHECK(last.first_output + last.rows == outputs, "some outputs would not be written");
    for (const Matrix& matrix : matrices.subspan(expert * each, each)) {
      check_fit(matrix, x, outputs);
      products.push_back({&matrix, tokens[expert]});
    }
  }
  multiply(path_for(path, type_of(x)), type_of(x), products, at::get_num_threads());
  return out;
}

TORCH_LIBRARY(anycard_cpu, ops) {
  ops.def("paths() -> str[]", paths);
  ops.def("use_threads(int count) -> int", use_threads);
  ops.def("linear(Tensor x, Tensor table, int outputs, str path) -> Tensor");
  ops.def("experts(Tensor x, Tensor ids, Tensor table, int outputs, str path) -> Tensor");
  ops.impl("linear", at::kCPU, linear);
  ops.impl("experts", at::kCPU, experts);
}

}  // namespace anycard
