// What the scheduler and each instruction set's kernels agree on.
#pragma once

#include <cstdint>

namespace anycard {

constexpr int kBlock = 32;  // Inputs that share a scale once they are rounded to 8 bits.
constexpr int kPanel = 16;  // Rows whose words are interleaved, so that a lane is an output.
constexpr int kLine = 64;
constexpr int kMostRows = 32;
constexpr int kMostTokens = 12;
constexpr int kSmallTile = kMostTokens / 2;  // In tokens. Its totals fit beside its sums in 32 registers.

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
  const int32_t* row_list;   // At 16 bits, the stored row for each output, or null.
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
  bool is_read_once;
  float* totals;  // [tokens, the kernel's rows]
};

struct Kernel {
  int rows, tokens;  // Of its largest tile.
  int block_bytes;
  // Writes one token's inputs as blocks, `stride` bytes apart.
  void (*prepare)(const Matrix&, Float, const float* inputs, char* blocks, int64_t stride);
  void (*multiply)(const Tile&);
};

constexpr int kPositions = 32;  // A page of the KV cache. vLLM's blocks hold whole pages.
constexpr int kSpan = 256;      // Positions whose attention is computed at once.
constexpr int kMostQueries = 8;

// Where one head of a span lies in the KV cache. A page outside the range is null.
struct Pages {
  int first, last;  // The positions to read, from the span's start.
  const char* keys[kSpan / kPositions];
  const char* values[kSpan / kPositions];
};

// A row's softmax over some positions: its highest logit, and the sum of e^(logit − highest).
struct Partial {
  float highest, total;
};

struct Span {
  Float type;
  int rows, head_size;
  int64_t key_stride;    // In bytes, from one dimension of a page's keys to the next.
  const float* queries;  // [kMostQueries, head_size], scaled.
  Pages cache, next;
  Partial* partials;  // [rows]
  float* outputs;     // [kMostQueries, head_size]
  int first[kMostQueries], last[kMostQueries];  // The positions that each row sees.
};

struct AttentionKernel {
  int rows;
  void (*attend)(const Span&);
};

struct Path {
  Kernel packed, plain, fp8, blocks;
  AttentionKernel attention;
  bool hints_single_reads = false;
};

extern const Path kAvx2, kAvxVnni, kAvx512Vnni, kAvx512Bf16;

}  // namespace anycard
