// Attention over one block of a sequence's keys. A row's result depends on its own keys alone, not
// on the rows beside it nor on what the rest of a page holds.
#pragma once

#include "kernels/float8.h"
#include "kernels/math.h"
#include "kernels/tile.h"

namespace playhead::PLAYHEAD_ISA {

template <class Fp8 = Float8, class Body>
PLAYHEAD_INLINE void with_cache(const HeadCache& cache, Body body) {
  if (cache.dtype == Dtype::float16) {
    body(static_cast<Half*>(cache.data));
  } else if (cache.dtype == Dtype::bfloat16) {
    body(static_cast<BFloat16*>(cache.data));
  } else if (cache.dtype == Dtype::fp8) {
    body(static_cast<Fp8*>(cache.data));
  } else {
    body(static_cast<float*>(cache.data));
  }
}

// A key beyond float16's range is stored as NaN, which fails its request. As an infinity it could
// score -inf, and be left out unnoticed.
PLAYHEAD_INLINE Vec checked_key(const Half*, Vec key) {
  return max(key, -key) < 65520.f ? key : splat(__builtin_nanf(""));
}
PLAYHEAD_INLINE Vec checked_key(const void*, Vec key) { return key; }

PLAYHEAD_INLINE Vec over(const Float8*, Vec x, float scale) { return x / scale; }
PLAYHEAD_INLINE Vec over(const void*, Vec x, float) { return x; }

inline void store_key_value(const HeadCache& cache, int slot, const float* key,
                            const float* value) {
  with_cache(cache, [&]<class T>(T* data) {
    const int dim = cache.dim, position = slot % kPageSize;
    T* values = data + slot / kPageSize * cache.page_stride;
    if (const int shared = cache.value_dim) {
      T* to = values + position * dim;
      each_vector(shared, [&](int d, auto io) {
        io.put(to + d, over(data, io.get(value + d), cache.value_scale));
      });
      each_vector(dim - shared, [&](int d, auto io) {
        io.put(to + shared + d, checked_key(data, over(data, io.get(key + d), cache.key_scale)));
      });
      return;
    }
    T* keys = values + kPageSize * dim;
    each_vector(dim, [&](int d, auto io) {
      io.put(values + position * dim + d, over(data, io.get(value + d), cache.value_scale));
      T narrowed[kLanes];
      store(narrowed, checked_key(data, over(data, io.get(key + d), cache.key_scale)));
      for (int i = 0; i < min(kLanes, dim - d); i++)
        keys[(d + i) * kPageSize + position] = narrowed[i];
    });
  });
}

// How many pages' keys or values are on their way from memory while the current ones are used.
constexpr int kPagesAhead = 4;
// How many half pages of the next keys a tile fetches, while it scores those that are in the cache.
constexpr int kLaterHalves = 4;

// A block's keys and values, by position within the block.
template <class T>
struct BlockPages {
  const T* data;
  const int32_t* pages;
  int dim;
  size_t page_stride;
  int value_dim;  // 0 unless the cache is latent.
  // The pages that are still to come from memory: first their keys are read, then their values.
  int first_cold = 0, end_cold = 0;
  UpcomingPages next = {};
  int next_fetched = 0;  // In half pages, by the earlier tiles.

  PLAYHEAD_INLINE const T* next_page(int index) const {
    return static_cast<const T*>(next.data) + next.pages[index] * page_stride;
  }
  // What is read `ahead` pages after the keys of `position`; past the end, the last thing read.
  PLAYHEAD_INLINE const T* upcoming(int position, int ahead) const {
    const int index = position / kPageSize + ahead, cold = end_cold - first_cold;
    if (index < end_cold) return key(index * kPageSize);
    const int beyond = index - cold - end_cold;
    if (beyond >= 0 && beyond < next.count) return next_page(beyond) + kPageSize * dim;
    return value(min(index - cold, end_cold - 1) * kPageSize);
  }
  // What a later tile fetches beside the keys of `position`: half of one of the next pages.
  PLAYHEAD_INLINE const T* later(unsigned position) const {
    const int half = next_fetched + position / (kKeyBlock / kLaterHalves);
    if (half >= 2 * next.count) return key(position);
    return next_page(half / 2) + half % 2 * kPageSize * dim;
  }
  PLAYHEAD_INLINE const T* page(unsigned position) const {
    return data + pages[position / kPageSize] * page_stride;
  }
  PLAYHEAD_INLINE const T* key(unsigned position) const {
    return page(position) + kPageSize * dim + position % kPageSize;
  }
  PLAYHEAD_INLINE const T* value(unsigned position) const {
    return page(position) + position % kPageSize * dim;
  }
};

struct KeyRange {
  int begin, end;
};

template <int M, int N, class T>
__attribute__((noinline)) void score_keys(const BlockPages<T>& block, const float* queries,
                                          int position, float* scores) {
  const T* keys[N];
  PLAYHEAD_UNROLL
  for (int n = 0; n < N; n++) keys[n] = block.key(position + n * kLanes);
  const size_t dim = block.dim;
  Tile<M, N> tile;
  tile.clear();
  const auto add = [&](size_t d) __attribute__((always_inline)) {
    tile.add_all(queries + d, dim, [&](int n) { return keys[n] + d * kPageSize; });
  };
  if (block.end_cold) {
    constexpr int kPages = (N * kLanes + kPageSize - 1) / kPageSize;
    const T* upcoming[kPages];
    for (int p = 0; p < kPages; p++) upcoming[p] = block.upcoming(position, kPagesAhead + p);
    for (size_t d = 0; d < dim; d++) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < kPages; p++) __builtin_prefetch(upcoming[p] + d * kPageSize);
      add(d);
    }
  } else {
    for (size_t d = 0; d < dim; d++) add(d);
  }
  tile.save(scores + position, kKeyBlock);
}

// A latent is stored once, as the values need it, so here lanes run over its dimensions.
template <int M, int N, class T>
__attribute__((noinline)) void score_latents(const BlockPages<T>& block, const float* queries,
                                             int position, float* scores) {
  const size_t dim = block.dim;
  const T* keys = block.value(position);
  Tile<M, N> tile;
  tile.clear();
  each_vector(block.dim, [&](int d, auto io) __attribute__((always_inline)) {
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) {
      __builtin_prefetch(keys + (n + N) * dim + d);
      const Vec key = io.get(keys + n * dim + d);
      PLAYHEAD_UNROLL
      for (int m = 0; m < M; m++) {
        tile.sums[m][n] = fma(io.get(queries + m * dim + d), key, tile.sums[m][n]);
      }
    }
  });
  PLAYHEAD_UNROLL
  for (int m = 0; m < M; m++) {
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) scores[m * kKeyBlock + position + n] = sum_lanes(tile.sums[m][n]);
  }
}

// Turns one row's scores into weights, and writes the largest score and their sum to `totals`.
inline void weigh_scores(float* scores, KeyRange keys, float* totals) {
  const int first = keys.begin / kLanes * kLanes, last = ceil_div(keys.end, kLanes) * kLanes;
  for (int i = first; i < keys.begin; i++) scores[i] = -kInfinity;
  for (int i = keys.end; i < last; i++) scores[i] = -kInfinity;
  Vec tops = splat(-kInfinity), sums{};
  for (int i = first; i < last; i += kLanes) tops = max(load(scores + i), tops);
  const float top = max_lane(tops);
  for (int i = first; i < last; i += kLanes) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    sums += weights;
  }
  totals[0] = top;
  totals[1] = sum_lanes(sums);
}

// A vector may run past a value's end, into the same page; those lanes are never read back.
template <int M, int N, class T>
__attribute__((noinline)) void add_value_strip(const BlockPages<T>& block, const float* weights,
                                               KeyRange keys, int column, Partial out) {
  const size_t dim = block.dim;
  Tile<M, N> tile;
  tile.resume(out.data + column, out.stride);
  for (int position = keys.begin; position < keys.end;) {
    const T* value = block.value(position) + column;
    const int page_end = min(keys.end, (position | (kPageSize - 1)) + 1);
    const auto add = [&]() __attribute__((always_inline)) {
      tile.add_all(weights + position, kKeyBlock, [&](int n) { return value + n * kLanes; });
    };
    if (block.end_cold) {
      const T* upcoming =
          block.upcoming(position, block.end_cold - block.first_cold + kPagesAhead) +
          position % kPageSize * dim + column;
      for (; position < page_end; position++, value += dim, upcoming += dim) {
        PLAYHEAD_UNROLL
        for (size_t i = 0; i < N * kLanes; i += 64 / sizeof(T)) __builtin_prefetch(upcoming + i);
        add();
      }
    } else {
      for (; position < page_end; position++, value += dim) add();
    }
  }
  tile.save(out.data + column, out.stride);
}

template <int M, class T>
void add_values(const BlockPages<T>& block, const float* weights, KeyRange keys, Partial out) {
  if (keys.begin >= keys.end) return;
  const int width = block.value_dim ? block.value_dim : block.dim;
  in_strips<widest(M)>(0, ceil_div(width, kLanes), [&]<int N>(Size<N>, int vector) {
    add_value_strip<M, N>(block, weights, keys, vector * kLanes, out);
  });
}

// Both ends of `keys` rise from row to row.
template <int M, class T>
void attend_rows(const BlockPages<T>& block, const float* queries, const KeyRange* keys,
                 Partial out, float* scores) {
  std::memset(out.data, 0, M * out.stride * sizeof(float));
  if (keys[0].begin >= keys[M - 1].end) return;
  if (block.value_dim) {
    constexpr int kKeys = 4 * (M + 1) <= kAccumulators ? 4 : 2;
    for (int position = keys[0].begin / kKeys * kKeys; position < keys[M - 1].end;
         position += kKeys) {
      score_latents<M, kKeys>(block, queries, position, scores);
    }
  } else {
    in_strips<widest(M)>(keys[0].begin / kLanes, ceil_div(keys[M - 1].end, kLanes),
                         [&]<int N>(Size<N>, int vector) {
                           score_keys<M, N>(block, queries, vector * kLanes, scores);
                         });
  }
  for (int m = 0; m < M; m++) {
    if (keys[m].begin >= keys[m].end) continue;
    weigh_scores(scores + m * kKeyBlock, keys[m], out.data + (m + 1) * out.stride - 2);
  }

  // Rows take their ragged ends alone: a zero weight would not hide a value that is not finite.
  const auto add_alone = [&](int m, KeyRange range) {
    add_values<1>(block, scores + m * kKeyBlock, range, {out.data + m * out.stride, out.stride});
  };
  const KeyRange shared{keys[M - 1].begin, max(keys[M - 1].begin, keys[0].end)};
  for (int m = 0; m < M; m++) add_alone(m, {keys[m].begin, min(keys[m].end, shared.begin)});
  add_values<M>(block, scores, shared, out);
  for (int m = 0; m < M; m++) add_alone(m, {shared.end, keys[m].end});
}

// Calls body(Size<rows>, pages, first row, each row's keys) for each register tile of the queries.
// With `SharesFetching`, tiles that are enough to fetch the whole next block all take a like part.
template <bool SharesFetching = false, class T, class Body>
PLAYHEAD_INLINE void in_query_tiles(const BlockPages<T>& block_pages, const QueryTile& tile,
                                    int block, Body body) {
  int token = 0, head = 0, fetched = 0;
  const bool shares =
      SharesFetching && ceil_div(tile.rows, kTileRows) * kLaterHalves >= 2 * kKeyBlock / kPageSize;
  in_row_tiles(tile.rows, [&](int first, int count) {
    KeyRange keys[kTileRows];
    for (int m = 0; m < count; m++) {
      const int end = tile.first_position + token + 1 - block * kKeyBlock;
      const int begin =
          max(tile.window ? end - tile.window : 0, tile.first_key - block * kKeyBlock);
      const int reach = tile.ahead ? end + tile.ahead[token] : end;
      keys[m] = {min(max(begin, 0), kKeyBlock), min(max(reach, 0), kKeyBlock)};
      if (++head == tile.group) head = 0, token++;
    }
    BlockPages<T> pages = block_pages;
    pages.next = tile.upcoming;
    if (first == 0 && !pages.value_dim && !shares) {  // Later rows find the pages in the cache.
      pages.first_cold = keys[0].begin / kPageSize;
      pages.end_cold = ceil_div(keys[count - 1].end, kPageSize);
    } else {
      pages.next_fetched = fetched;
      fetched += kLaterHalves;
    }
    with_rows(count, [&]<int M>(Size<M> rows) { body(rows, pages, first, keys); });
  });
}

inline void attend_block(const HeadCache& cache, const QueryTile& tile, int block, Partial out,
                         float* scores) {
  with_cache<ReducedFloat8>(cache, [&]<class T>(const T* data) {
    const BlockPages<T> pages{data, tile.pages + block * (kKeyBlock / kPageSize), cache.dim,
                              cache.page_stride, cache.value_dim};
    in_query_tiles(pages, tile, block,
                   [&]<int M>(Size<M>, const BlockPages<T>& own, int first, const KeyRange* keys) {
                     attend_rows<M>(own, tile.queries + first * cache.dim, keys,
                                    {out.data + first * out.stride, out.stride}, scores);
                   });
  });
}

// Folds the next block into `total`. A row whose weights sum to zero has seen no key.
inline void merge_partial(Partial total, Partial next, int rows, int dim) {
  const int top_at = total.stride - 2, sum_at = total.stride - 1;
  const auto row = [](Partial of, int i) { return of.data + i * of.stride; };
  for (int first = 0; first < rows; first += kLanes) {
    // One side has the larger score and keeps its scale, so one `exp` serves a vector of rows.
    const int count = min(kLanes, rows - first);
    float gaps[kLanes] = {};
    for (int i = 0; i < count; i++) {
      gaps[i] = row(next, first + i)[top_at] - row(total, first + i)[top_at];
    }
    const Vec gap = load(gaps), factor = exp(-max(gap, -gap));
    const Vec scales_a = gap > 0 ? factor : splat(1), scales_b = gap > 0 ? splat(1) : factor;
    for (int i = 0; i < count; i++) {
      float* a = row(total, first + i);
      const float* b = row(next, first + i);
      if (b[sum_at] == 0) continue;
      if (a[sum_at] == 0) {
        std::memcpy(a, b, total.stride * sizeof(float));
        continue;
      }
      const float scale_a = scales_a[i], scale_b = scales_b[i];
      for (int d = 0; d < dim; d += kLanes) {
        store(a + d, fma(load(a + d), splat(scale_a), load(b + d) * scale_b));
      }
      a[top_at] = a[top_at] > b[top_at] ? a[top_at] : b[top_at];
      a[sum_at] = a[sum_at] * scale_a + b[sum_at] * scale_b;
    }
  }
}

}  // namespace playhead::PLAYHEAD_ISA
