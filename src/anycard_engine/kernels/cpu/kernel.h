// What the scheduler and each instruction set's kernels agree on.
#pragma once

#include <cstdint>

namespace anycard {

constexpr int kBlock = 32;  // Inputs that share a scale once they are rounded to 8 bits.
constexpr int kPanel = 16;  // Rows whose words are interleaved, so that a lane is an output.
constexpr int kLine = 64;
constexpr int kMostRows = 32;
constexpr int kMostTokens = 12;

// The type of the inputs, outputs, plain weights and integer weights' scales.
enum class Float { bfloat16, float16, float32 };

constexpr int size_of(Float type) { return type == Float::float32 ? 4 : 2; }

// In the order of `ENCODINGS` in checkpoint/encodings.py, which says what each means.
// The last stands for all of GGUF's block encodings.
enum class Encoding : int64_t { integer, fp8, mxfp8, nvfp4, mxfp4, blocks };

constexpr bool has_byte_scales(Encoding encoding) {
  return encoding > Encoding::fp8 && encoding != Encoding::blocks;
}

// The class of this name in checkpoint/encodings.py.
struct Blocks {
  int64_t zero, has_mins, sub_block, has_table;
  int8_t table[16];

  bool operator==(const Blocks&) const = default;
};

// One row of the table that packed.py makes.
struct Matrix {
  const char* words;        // [rows / 16, words, 16]; at 16 bits, the weights as [rows, columns].
  const char* scales;       // [rows / 16, groups, 16]
  const uint8_t* zeros;     // As the scales, or null if each is the middle code.
  const int32_t* gather;    // The input that each column reads, or null.
  const float* row_scales;  // Or null.
  const int8_t* sub_scales;  // [rows / 16, bytes, 16], or null.
  Encoding encoding;
  Blocks kind;
  int64_t bits, group;
  int64_t rows;     // Without padding.
  int64_t columns;  // With it.
  int64_t lead;     // Padding before the first input.
  int64_t inputs;
  int64_t first_output;

  int64_t blocks() const { return columns / kBlock; }
  int64_t groups() const { return (columns + group - 1) / group; }
  bool is_fp8() const { return encoding != Encoding::integer && bits == 8; }
  int64_t row_bytes(Float type) const {
    return bits == 16 ? columns * size_of(type) : columns * bits / 8;
  }
};

// A few tokens times a few rows, over every column.
struct Tile {
  const Matrix& matrix;
  Float type;
  int64_t first_row;
  const char* blocks;  // [blocks, tokens], as `prepare` wrote them.
  int tokens;
  const char* ahead;  // Weights to fetch meanwhile: `lines` cache lines for each block.
  int lines;
  float* totals;  // [tokens, the kernel's rows]
};

struct Kernel {
  int rows, tokens;  // Of its largest tile.
  int block_bytes;
  // Writes one token's inputs as blocks, `stride` bytes apart.
  void (*prepare)(const Matrix&, Float, const float* inputs, char* blocks, int64_t stride);
  void (*multiply)(const Tile&);
};

struct Path {
  Kernel packed, plain, fp8, blocks;
};

extern const Path kAvx2, kAvxVnni, kAvx512Vnni, kAvx512Bf16;

}  // namespace anycard
