// Causal attention over the paged cache that vLLM's CPU backend writes for its `vec` kernels.
//
// A context is cut into spans at fixed positions, whose results are merged in order. So a token's
// result depends neither on its batch nor on which threads ran its spans.
#include <omp.h>

#include <cmath>
#include <vector>

#include "products.h"
#include "rows.h"

namespace anycard {
namespace {

constexpr int64_t kTilesForAThread = 8;  // With fewer, the threads share each tile's spans.

// A row is one token's query for one head. A tile's rows all read the same head of the cache.
struct QueryTile {
  int64_t request, kv_head;
  int64_t first_token;  // The request's first, in the batch.
  int64_t position;     // Of that token.
  int64_t first_row, rows;
  int64_t first, last;  // The positions that any of its rows sees.

  int64_t first_span() const { return first / kSpan; }
  int64_t last_span() const { return (last - 1) / kSpan; }
};

// The weighted sums of values for a tile's rows, not yet divided by their totals.
struct Sums {
  Partial partials[kMostQueries];
  std::vector<float> outputs;

  explicit Sums(int64_t size) : outputs(kMostQueries * size) { clear(); }

  void clear() {
    std::ranges::fill(partials, Partial{-INFINITY, 0});
    std::ranges::fill(outputs, 0);
  }

  void merge(const Sums& other, int64_t rows) {
    const int64_t size = outputs.size() / kMostQueries;
    for (int64_t row = 0; row < rows; ++row) {
      Partial& ours = partials[row];
      const Partial& theirs = other.partials[row];
      if (theirs.total == 0) continue;
      const float highest = std::max(ours.highest, theirs.highest);
      const float kept = std::exp(ours.highest - highest), added = std::exp(theirs.highest - highest);
      ours = {highest, std::fma(ours.total, kept, theirs.total * added)};
      for (int64_t at = row * size; at < (row + 1) * size; at += 8) {
        const __m256 more = load<__m256>(&other.outputs[at]) * added;
        store(&outputs[at], Bits256::fma(load<__m256>(&outputs[at]), Bits256::all(kept), more));
      }
    }
  }
};

struct Attention {
  const Tensor &query, &cache, &table, &out;
  const AttentionKernel kernel;
  const float scale;
  const int64_t window;
  const Float type = type_of(query);
  const int64_t size = query.size(2), block_size = cache.size(2), group = query.size(1) / cache.size(1);
  std::vector<QueryTile> tiles;

  int64_t first_seen(int64_t position) const { return window > 0 ? std::max<int64_t>(position + 1 - window, 0) : 0; }

  void add_request(int64_t request, int64_t first_token, int64_t tokens, int64_t length) {
    TORCH_CHECK(tokens <= length && length <= table.size(1) * block_size && first_token + tokens <= query.size(0));
    const int64_t position = length - tokens, rows = tokens * group;
    for (int64_t head = 0; head < cache.size(1); ++head) {
      for (int64_t row = 0; row < rows; row += kernel.rows) {
        const int64_t count = std::min<int64_t>(kernel.rows, rows - row);
        tiles.push_back({request, head, first_token, position, row, count,
                         first_seen(position + row / group), position + (row + count - 1) / group + 1});
      }
    }
  }

  char* row_in(const Tensor& tensor, const QueryTile& tile, int64_t row) const {
    const int64_t token = tile.first_token + (tile.first_row + row) / group;
    const int64_t head = tile.kv_head * group + (tile.first_row + row) % group;
    return static_cast<char*>(tensor.data_ptr()) + 2 * (token * tensor.stride(0) + head * tensor.stride(1));
  }

  // A block holds a head's keys as [size, positions], and then its values as [positions, size].
  Pages pages_of(const QueryTile& tile, int64_t span) const {
    const int64_t start = span * kSpan;
    Pages pages{int(std::max<int64_t>(tile.first - start, 0)), int(std::min<int64_t>(tile.last - start, kSpan))};
    const int32_t* const blocks = table.const_data_ptr<int32_t>() + tile.request * table.stride(0);
    for (int page = pages.first / kPositions; page * kPositions < pages.last; ++page) {
      const int64_t position = start + page * kPositions, offset = position % block_size;
      const char* const block = static_cast<const char*>(cache.const_data_ptr()) +
                                2 * (blocks[position / block_size] * cache.stride(0) + tile.kv_head * cache.stride(1));
      pages.keys[page] = block + 2 * offset;
      pages.values[page] = block + 2 * (block_size + offset) * size;
    }
    return pages;
  }

  void read_queries(const QueryTile& tile, std::vector<float>& queries) const {
    queries.assign(kMostQueries * size, 0);
    for (int64_t row = 0; row < tile.rows; ++row) widen(row_in(query, tile, row), type, size, &queries[row * size]);
    for (int64_t at = 0; at < tile.rows * size; at += 8) store(&queries[at], load<__m256>(&queries[at]) * scale);
  }

  void attend(const QueryTile& tile, int64_t number, const std::vector<float>& queries, Sums& sums) const {
    Pages next{};
    if (number < tile.last_span()) next = pages_of(tile, number + 1);
    else if (&tile != &tiles.back()) next = pages_of((&tile)[1], (&tile)[1].first_span());
    Span span{type, int(tile.rows), int(size), 2 * block_size, queries.data(),
              pages_of(tile, number), next, sums.partials, sums.outputs.data()};
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t position = tile.position + (tile.first_row + row) / group;
      span.first[row] = first_seen(position) - number * kSpan;
      span.last[row] = position + 1 - number * kSpan;
    }
    kernel.attend(span);
  }

  void write(const QueryTile& tile, Sums& sums) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* const values = &sums.outputs[row * size];
      const float inverse = 1 / sums.partials[row].total;
      for (int64_t at = 0; at < size; at += 8) store(values + at, load<__m256>(values + at) * inverse);
      narrow(values, type, size, row_in(out, tile, row));
    }
  }

  void share_tiles(int threads) const {
    const int64_t chunk = std::max<int64_t>(tiles.size() / threads / 32, 4);
#pragma omp parallel num_threads(threads)
    {
      std::vector<float> queries;
      Sums whole(size), part(size);
#pragma omp for schedule(dynamic, chunk) nowait
      for (const QueryTile& tile : tiles) {
        read_queries(tile, queries);
        whole.clear();
        for (int64_t span = tile.first_span(); span <= tile.last_span(); ++span) {
          attend(tile, span, queries, part);
          whole.merge(part, tile.rows);
        }
        write(tile, whole);
      }
    }
  }

  void share_spans(int threads) const {
    std::vector<std::pair<const QueryTile*, int64_t>> spans;
    std::vector<int64_t> starts;
    for (const QueryTile& tile : tiles) {
      starts.push_back(spans.size());
      for (int64_t span = tile.first_span(); span <= tile.last_span(); ++span) spans.emplace_back(&tile, span);
    }
    starts.push_back(spans.size());
    std::vector<std::optional<Sums>> parts(spans.size());
    const int64_t chunk = std::max<int64_t>(spans.size() / threads / 4, 1);
#pragma omp parallel num_threads(threads)
    {
      std::vector<float> queries;
      const QueryTile* read = nullptr;
#pragma omp for schedule(dynamic, chunk)
      for (size_t at = 0; at < spans.size(); ++at) {
        const auto [tile, span] = spans[at];
        if (std::exchange(read, tile) != tile) read_queries(*tile, queries);
        attend(*tile, span, queries, parts[at].emplace(size));
      }
#pragma omp for nowait
      for (size_t at = 0; at < tiles.size(); ++at) {
        Sums whole(size);
        for (int64_t part = starts[at]; part < starts[at + 1]; ++part) whole.merge(*parts[part], tiles[at].rows);
        write(tiles[at], whole);
      }
    }
  }
};

// `query` and `out` are [tokens, heads, size], and `cache` is [blocks, heads, positions, 2 × size].
// A token sees the last `window` positions up to its own, or all of them if that is not positive.
void attention(const Tensor& query, const Tensor& cache, const Tensor& starts, const Tensor& lengths,
               const Tensor& table, double scale, int64_t window, const Tensor& out, std::string_view path) {
  TORCH_CHECK(query.dim() == 3 && query.sizes() == out.sizes() && query.stride(2) == 1 && out.stride(2) == 1);
  TORCH_CHECK(query.element_size() == 2 && query.dtype() == cache.dtype() && query.dtype() == out.dtype());
  TORCH_CHECK(cache.dim() == 4 && cache.size(2) % kPositions == 0 && query.size(2) % kPositions == 0 &&
              cache.size(3) == 2 * query.size(2) && cache.stride(3) == 1 && cache.stride(2) == cache.size(3) &&
              query.size(1) % cache.size(1) == 0);
  TORCH_CHECK(starts.numel() == lengths.numel() + 1 && table.size(0) >= lengths.numel() && table.stride(1) == 1);
  Attention all{query, cache, table, out, path_named(path).attention, float(scale), window};
  const auto start = starts.accessor<int32_t, 1>(), length = lengths.accessor<int32_t, 1>();
  for (int64_t request = 0; request < lengths.numel(); ++request) {
    all.add_request(request, start[request], start[request + 1] - start[request], length[request]);
  }
  const int threads = at::get_num_threads();
  if (std::ssize(all.tiles) < kTilesForAThread * threads) all.share_spans(threads);
  else all.share_tiles(threads);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anycard_cpu, ops) {
  ops.def("attention(Tensor query, Tensor cache, Tensor starts, Tensor lengths, Tensor table, float scale,"
          " int window, Tensor(a!) out, str path) -> ()");
  ops.impl("attention", at::kCPU, attention);
}

}  // namespace anycard
