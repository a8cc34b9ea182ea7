// Cuts products into tiles that suit the caches, and shares those among the threads.
#include "schedule.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "rows.h"

namespace anycard {
namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// `count` things in `parts` runs of nearly equal length.
struct EvenSplit {
  int64_t count, parts;
  int64_t first(int64_t part) const { return count * part / parts; }
  int64_t size(int64_t part) const { return first(part + 1) - first(part); }
};

// One sweep over a matrix, with as many tokens as stay in the second-level cache meanwhile.
struct Pass {
  const Matrix& matrix;
  const Kernel& kernel;
  std::span<const Token> tokens;
  int64_t blocks_at;   // In the scratch memory.
  bool prepares;       // False if an earlier pass has the same blocks.
  bool is_read_once;   // Whether to tell the caches so.
  int64_t first_unit;  // A unit is the kernel's rows, for all the pass's tokens.

  EvenSplit tiles() const { return {std::ssize(tokens), ceil_div(tokens.size(), kernel.tokens)}; }
  int64_t token_bytes() const { return matrix.blocks() * kernel.block_bytes; }
};

bool read_alike(const Product& first, const Product& second) {
  const Matrix &a = *first.matrix, &b = *second.matrix;
  return first.tokens.data() == second.tokens.data() && a.gather == b.gather && a.bits == b.bits &&
         a.encoding == b.encoding && a.kind == b.kind && a.columns == b.columns && a.lead == b.lead;
}

const Kernel& kernel_for(const Matrix& matrix, const Path& path) {
  if (matrix.bits == 16) return path.plain;
  if (matrix.encoding == Encoding::blocks) return path.blocks;
  return matrix.is_fp8() ? path.fp8 : path.packed;
}

struct Plan {
  std::vector<Pass> passes;
  int64_t units = 0, scratch_bytes = 0, widest = 0;

  Plan(const Path& path, std::span<const Product> products) {
    static const int64_t budget = std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 512L << 10) / 2;
    for (const Product& product : products) {
      const Matrix& matrix = *product.matrix;
      const Kernel& kernel = kernel_for(matrix, path);
      const int64_t token_bytes = matrix.blocks() * kernel.block_bytes;
      const int64_t fit = std::max<int64_t>(budget / token_bytes / kernel.tokens, 2) * kernel.tokens;
      const EvenSplit split{std::ssize(product.tokens), ceil_div(product.tokens.size(), fit)};
      const bool prepares = &product == products.data() || !read_alike(product, (&product)[-1]);
      for (int64_t part = 0; part < split.parts; ++part) {
        const int64_t at = prepares ? scratch_bytes : passes.end()[-split.parts].blocks_at;
        const auto tokens = product.tokens.subspan(split.first(part), split.size(part));
        const bool once = path.hints_single_reads && std::ssize(tokens) <= kernel.tokens;
        passes.push_back({matrix, kernel, tokens, at, prepares, once, units});
        if (prepares) scratch_bytes += ceil_div(tokens.size() * token_bytes, kLine) * kLine;
        units += ceil_div(matrix.rows, kernel.rows);
      }
      widest = std::max({widest, matrix.columns, matrix.inputs});
    }
  }

  const Pass& pass_of(int64_t unit) const {
    return std::ranges::upper_bound(passes, unit, {}, &Pass::first_unit)[-1];
  }
};

// `row` and `spare` each hold the plan's widest row.
void prepare_tile(const Pass& pass, int64_t tile, Float type, char* scratch, float* row, float* spare) {
  const Matrix& matrix = pass.matrix;
  const int64_t first = pass.tiles().first(tile), count = pass.tiles().size(tile);
  char* blocks = scratch + pass.blocks_at + first * pass.token_bytes();
  for (const Token& token : pass.tokens.subspan(first, count)) {
    if (matrix.gather) {
      widen(token.inputs, type, matrix.inputs, spare);
      // Padding reads a zero: a real input there could coarsen its block's scale.
      for (int64_t k = 0; k < matrix.columns; ++k) {
        row[k] = matrix.gather[k] < 0 ? 0 : spare[matrix.gather[k]];
      }
    } else {
      std::fill_n(row, matrix.lead, 0);
      widen(token.inputs, type, matrix.inputs, row + matrix.lead);
      std::fill(row + matrix.lead + matrix.inputs, row + matrix.columns, 0);
    }
    pass.kernel.prepare(matrix, type, row, blocks, count * pass.kernel.block_bytes);
    blocks += pass.kernel.block_bytes;
  }
}

void fetch_groups(const Matrix& matrix, Float type, int64_t first_row, int rows) {
  const int64_t first = first_row * matrix.groups(), count = rows * matrix.groups();
  const int size = size_of(matrix.encoding == Encoding::fp8 ? Float::float32 : type);
  const char* ahead = matrix.scales + first * size;
  fetch(ahead, ceil_div(count * size, kLine));
  if (!matrix.zeros) return;
  ahead = reinterpret_cast<const char*>(matrix.zeros) + first;
  fetch(ahead, ceil_div(count, kLine));
}

void scale_rows(float* totals, const float* scales, int rows) {
  for (int at = 0; at < rows; at += 8) {
    store(totals + at, load<__m256>(totals + at) * load<__m256>(scales + at));
  }
}

// The weights of one unit.
struct Rows {
  const Matrix* matrix = nullptr;
  int64_t first = 0, count = 0;

  const char* words(Float type) const { return matrix->words + first * matrix->row_bytes(type); }
  int64_t bytes(Float type) const { return count * matrix->row_bytes(type); }
};

// None where the rows are listed, and so do not lie together.
Rows rows_of(const Pass& pass, int64_t unit) {
  if (pass.matrix.row_list) return {};
  return {&pass.matrix, (unit - pass.first_unit) * pass.kernel.rows, pass.kernel.rows};
}

// Fetches the next unit's weights at an even pace, so that memory and arithmetic overlap.
void run_unit(const Pass& pass, int64_t unit, const Rows& next, Float type, const char* scratch) {
  const Matrix& matrix = pass.matrix;
  const int rows = pass.kernel.rows;
  const int64_t row = (unit - pass.first_unit) * rows, next_bytes = next.matrix ? next.bytes(type) : 0;
  const int64_t first_byte = (matrix.first_output + row) * size_of(type);
  const EvenSplit tiles = pass.tiles();
  const int64_t pace = ceil_div(next_bytes, kLine * matrix.blocks() * tiles.parts);
  // For one token the kernel fetches the scales as it goes, since a burst would stall it.
  if (tiles.count > 1 && next.matrix && next.matrix->scales && next.matrix->encoding <= Encoding::fp8) {
    fetch_groups(*next.matrix, type, next.first, next.count);
  }
  alignas(kLine) float totals[kMostTokens * kMostRows];
  for (int64_t tile = 0; tile < tiles.parts; ++tile) {
    const int64_t first = tiles.first(tile), fetched = tile * pace * kLine * matrix.blocks();
    const int count = tiles.size(tile), lines = fetched < next_bytes ? pace : 0;
    const char* blocks = scratch + pass.blocks_at + first * pass.token_bytes();
    const auto tokens = pass.tokens.subspan(first, count);
    for (const Token& token : tokens) __builtin_prefetch(token.outputs + first_byte, /*for writing*/ 1);
    const char* const ahead = lines ? next.words(type) + fetched : nullptr;
    pass.kernel.multiply({matrix, type, row, blocks, count, ahead, lines, pass.is_read_once, totals});
    for (int t = 0; t < count; ++t) {
      if (matrix.row_scales) scale_rows(totals + t * rows, matrix.row_scales + row, rows);
      narrow(totals + t * rows, type, std::min<int64_t>(rows, matrix.rows - row), tokens[t].outputs + first_byte);
    }
  }
}

struct alignas(kLine) Line {
  char bytes[kLine];
};

struct alignas(kLine) Cursor {
  std::atomic<int64_t> taken{0};
};

}  // namespace

void multiply(const Path& path, Float type, std::span<const Product> products, int threads) {
  const Plan plan(path, products);
  if (!plan.units) return;
  const auto memory = std::make_unique_for_overwrite<Line[]>(plan.scratch_bytes / kLine);
  char* const scratch = reinterpret_cast<char*>(memory.get());
  std::vector<std::pair<const Pass*, int64_t>> tiles;
  for (const Pass& pass : plan.passes) {
    for (int64_t tile = 0; pass.prepares && tile < pass.tiles().parts; ++tile) {
      tiles.emplace_back(&pass, tile);
    }
  }
  const auto rows = std::make_unique_for_overwrite<float[]>(2 * plan.widest * threads);
  const EvenSplit shares{plan.units, threads};
  std::vector<Cursor> cursors(threads);
  // Taking work waits for the fetches in flight, which is costly where a unit is just one token's.
  const bool is_decode = std::ranges::all_of(products, [](auto& one) { return one.tokens.size() == 1; });
  const int64_t at_once = is_decode ? std::clamp<int64_t>(plan.units / threads / 32, 1, 8) : 1;
  std::atomic<int64_t> next_tile = 0, tiles_done = 0;

#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    float* const row = rows.get() + 2 * plan.widest * thread;
    for (int64_t at; (at = next_tile++) < std::ssize(tiles); ++tiles_done) {
      prepare_tile(*tiles[at].first, tiles[at].second, type, scratch, row, row + plan.widest);
    }
    // Not a barrier: a thread that has lost its core to another process holds no one up.
    // It fetches its first weights while it waits.
    const Rows first = shares.size(thread) ? rows_of(plan.pass_of(shares.first(thread)), shares.first(thread)) : Rows{};
    for (int64_t at = 0; tiles_done < std::ssize(tiles); at += kLine) {
      if (first.matrix && at < first.bytes(type)) _mm_prefetch(first.words(type) + at, _MM_HINT_T1);
      else _mm_pause();
    }
    // Its own share first, in order, and then whatever the others have left.
    for (int turn = 0; turn < threads; ++turn) {
      const int share = (thread + turn) % threads;
      const int64_t start = shares.first(share), size = shares.size(share);
      for (int64_t taken; (taken = cursors[share].taken.fetch_add(at_once)) < size;) {
        for (int64_t unit = start + taken; unit < start + std::min(taken + at_once, size); ++unit) {
          const Rows next = unit + 1 < start + size ? rows_of(plan.pass_of(unit + 1), unit + 1) : Rows{};
          run_unit(plan.pass_of(unit), unit, next, type, scratch);
        }
      }
    }
  }
}

}  // namespace anycard
