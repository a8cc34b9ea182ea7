// What ops.cpp offers to the operators that are built on its products.
#pragma once

#include <span>

#include "tensors.h"

namespace anycard {

const Path& path_named(std::string_view name);

std::span<const Matrix> matrices_of(const Tensor& table);

// The matrices' outputs side by side, for every token.
Tensor side_by_side(const Tensor& input, std::span<const Matrix> matrices, int64_t outputs,
                    std::string_view path);

// A row for each (token, choice) pair, from its expert's matrices; zeros where the id is negative.
// `input` has a row for each token or for each pair, and `table` is [experts, matrices, fields].
Tensor experts(const Tensor& input, const Tensor& chosen, const Tensor& table, int64_t outputs,
               std::string_view path);

// In rowwise.cpp.
Tensor silu_and_mul(const Tensor& input);

}  // namespace anycard
