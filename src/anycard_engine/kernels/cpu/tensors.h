#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "kernel.h"

namespace anycard {

using at::Tensor;

inline Float type_of(const Tensor& x) {
  if (x.scalar_type() == at::kBFloat16) return Float::bfloat16;
  if (x.scalar_type() == at::kHalf) return Float::float16;
  TORCH_CHECK(x.scalar_type() == at::kFloat, "no kernel takes ", x.scalar_type());
  return Float::float32;
}

}  // namespace anycard
