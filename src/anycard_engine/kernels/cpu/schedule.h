#pragma once

#include <span>

#include "kernel.h"

namespace anycard {

// Where one token is read, and where its outputs go.
struct Token {
  const char* inputs;
  char* outputs;
};

struct Product {
  const Matrix* matrix;
  std::span<const Token> tokens;
};

// Computes them all in one parallel region. No token's result depends on the others.
void multiply(const Path& path, Float type, std::span<const Product> products, int threads);

}  // namespace anycard
