// Kernels over keys that lie anywhere in the cache. All heads read each key, so lanes run over
// heads, and a key's score is the same whichever keys are listed beside it.
//
// With kPaired, a 32-bit unit holds two bfloat16s in place of a float, and one instruction takes
// both products: two dimensions of a score, or two keys of a weighted sum.
#pragma once

#include "kernels/attention.h"
#include "kernels/bfloat16.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kTileVectors = widest(kTileRows);

template <class Body>
PLAYHEAD_INLINE void with_key_type(Dtype dtype, Body body) {
  HeadCache typed{};
  typed.dtype = dtype;
  with_cache(typed, body);
}

inline void store_key(const float* from, int count, float scale, Dtype dtype, void* to) {
  with_key_type(dtype, [&]<class T>(T* type) {
    each_vector(count, [&](int d, auto io) {
      io.put(static_cast<T*>(to) + d, checked_key(type, over(type, io.get(from + d), scale)));
    });
  });
}

// Widens some columns of `rows` keys from `first` on. Rows past the list's end repeat its last key.
inline void widen_keys(const KeyList& keys, int first, int rows, int column, int count, float* to,
                       size_t stride) {
  with_key_type(keys.dtype, [&]<class T>(T*) {
    for (int row = 0; row < rows; row++, to += stride) {
      const T* key = static_cast<const T*>(keys.keys[min(first + row, keys.count - 1)]) + column;
      each_vector(count, [&](int d, auto io) { store(to + d, io.get(key + d)); });
    }
  });
}

// Both must be bfloat16s already.
PLAYHEAD_INLINE Vec pair_of(Vec first, Vec second) { return Vec(Bits(first) >> 16 | Bits(second)); }

inline void pair_rows(float* rows, int count, int stride) {
  const auto rounded = [&](int row, int i) {
    BFloat16 narrowed[kLanes];
    store(narrowed, row < count ? load(rows + row * stride + i) : Vec{});
    return load(narrowed);
  };
  for (int row = 0; row < count; row += 2) {
    for (int i = 0; i < stride; i += kLanes) {
      store(rows + row / 2 * stride + i, pair_of(rounded(row, i), rounded(row + 1, i)));
    }
  }
}

// Gives each pair of keys a row, with a unit for each of some columns.
inline void pair_keys(const KeyList& keys, int column, int count, float* to, size_t stride) {
  for (int row = 0; row < keys.count; row += 2, to += stride) {
    const auto* first = static_cast<const BFloat16*>(keys.keys[row]) + column;
    const auto* second =
        static_cast<const BFloat16*>(keys.keys[min(row + 1, keys.count - 1)]) + column;
    each_vector(count, [&](int d, auto io) {
      store(to + d, pair_of(io.get(first + d), io.get(second + d)));
    });
  }
}

// Copies a tile of keys as units, in rows of dim + kMaxLanes. Pairs lie in the cache as they are.
template <bool kPaired>
PLAYHEAD_INLINE void take_tile(KeyList keys, int first, int dim, float* to) {
  if (kPaired) keys.dtype = Dtype::float32;
  widen_keys(keys, first, kTileRows, 0, dim >> kPaired, to, dim + kMaxLanes);
}

// Adds x[m * stride] times each vector of `row` to the tile's row m.
template <bool kPaired, int M, int N>
PLAYHEAD_INLINE void add_units(Tile<M, N>& tile, const float* x, size_t stride, const float* row) {
  if constexpr (kPaired) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Bits factor = Bits{} + read<uint32_t>(x + m * stride);
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) {
        Bits sums = Bits(tile.sums[m][n]);
        BFloat16Dots::add(sums, read<Bits>(row + n * kLanes), factor);
        tile.sums[m][n] = Vec(sums);
      }
    }
  } else {
    tile.add_all(x, stride, [&](int n) { return row + n * kLanes; });
  }
}

// The products of a tile of keys with N vectors of heads. While it multiplies, it fetches the tile
// at `upcoming` from memory.
template <bool kPaired, int N>
PLAYHEAD_INLINE Tile<kTileRows, N> multiply_keys(const HeadQueries& q, int head, const float* keys,
                                                 const KeyList& list, int upcoming) {
  const int units = q.dim >> kPaired;
  const size_t stride = q.dim + kMaxLanes, share = ceil_div(units, kTileRows);
  const size_t bytes_a_turn = list.item_bytes * kTileRows << kPaired;
  const float* queries = q.columns + head;
  Tile<kTileRows, N> tile;
  tile.clear();
  for (size_t d = 0, m = 0; m < kTileRows; m++) {
    const char* next = static_cast<const char*>(list.keys[min(upcoming + m, list.count - 1)]);
    for (const size_t end = min(d + share, units); d < end; d++, next += bytes_a_turn) {
      __builtin_prefetch(next);
      add_units<kPaired>(tile, keys + d, stride, queries);
      queries += q.stride;
    }
  }
  return tile;
}

constexpr int kKeysAhead = 2 * kTileRows;

template <bool kPaired, int N>
__attribute__((noinline)) void add_index_scores(const HeadQueries& q, int head,
                                                const float* weights, const float* keys,
                                                const KeyList& list, int upcoming, Vec* scores) {
  Tile<kTileRows, N> tile = multiply_keys<kPaired, N>(q, head, keys, list, upcoming);
  PLAYHEAD_UNROLL
  for (int m = 0; m < kTileRows; m++) {
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) {
      scores[m] = fma(max(Vec{}, tile.sums[m][n]), load(weights + head + n * kLanes), scores[m]);
    }
  }
}

template <bool kPaired>
void score_index_as(const HeadQueries& q, const float* weights, const KeyList& keys, float* scores,
                    float* scratch) {
  for (int first = 0; first < keys.count; first += kTileRows) {
    take_tile<kPaired>(keys, first, q.dim, scratch);
    Vec sums[kTileRows] = {};
    in_strips<kTileVectors>(0, ceil_div(q.heads, kLanes), [&]<int N>(Size<N>, int vector) {
      add_index_scores<kPaired, N>(q, vector * kLanes, weights, scratch, keys, first + kKeysAhead,
                                   sums);
    });
    for (int m = 0; m < min(kTileRows, keys.count - first); m++) {
      scores[first + m] = sum_lanes(sums[m]);
    }
  }
}

template <bool kPaired, int N>
__attribute__((noinline)) void score_listed(const HeadQueries& q, int head, const float* keys,
                                            const KeyList& list, int upcoming, float* scores) {
  multiply_keys<kPaired, N>(q, head, keys, list, upcoming).save(scores + head, q.stride);
}

// Turns [key][head] scores into weights, and gives each head its largest score and their sum.
inline void weigh_listed(const HeadQueries& q, int count, float* scores, Partial out) {
  for (int head = 0; head < q.heads; head += kLanes) {
    Vec tops = splat(-kInfinity), sums{};
    for (int key = 0; key < count; key++) tops = max(load(scores + key * q.stride + head), tops);
    for (int key = 0; key < count; key++) {
      const Vec weights = exp(load(scores + key * q.stride + head) - tops);
      store(scores + key * q.stride + head, weights);
      sums += weights;
    }
    for (int i = 0; i < min(kLanes, q.heads - head); i++) {
      float* totals = out.data + (head + i + 1) * out.stride - 2;
      totals[0] = tops[i];
      totals[1] = sums[i];
    }
  }
}

template <bool kPaired, int M>
__attribute__((noinline)) void add_listed_values(const float* weights, size_t stride,
                                                 const float* values, int count, Partial out) {
  Tile<M, kTileVectors> tile;
  tile.clear();
  for (int key = 0; key < count; key++, weights += stride, values += kTileVectors * kLanes) {
    add_units<kPaired>(tile, weights, 1, values);
  }
  tile.save(out.data, out.stride);
}

template <bool kPaired>
void attend_listed_as(const HeadQueries& q, const KeyList& keys, int value_dim, Partial out,
                      float* scratch) {
  float *scores = scratch, *widened = scratch + kListedKeys * q.stride;
  for (int first = 0; first < keys.count; first += kTileRows) {
    take_tile<kPaired>(keys, first, q.dim, widened);
    in_strips<kTileVectors>(0, ceil_div(q.heads, kLanes), [&]<int N>(Size<N>, int vector) {
      score_listed<kPaired, N>(q, vector * kLanes, widened, keys, first + kKeysAhead,
                               scores + first * q.stride);
    });
  }
  weigh_listed(q, keys.count, scores, out);
  if (kPaired) pair_rows(scores, keys.count, q.stride);

  // A strip of every value stays in the first-level cache while all heads read it. The last may
  // run past the values' end; those lanes are never read back.
  constexpr int kColumns = kTileVectors * kLanes;
  static_assert(kValueStrip % kColumns == 0);
  for (int column = 0; column < value_dim; column += kColumns) {
    const int width = min(kColumns, value_dim - column);
    if constexpr (kPaired) {
      pair_keys(keys, column, width, widened, kColumns);
    } else {
      widen_keys(keys, 0, keys.count, column, width, widened, kColumns);
    }
    in_row_tiles(q.heads, [&](int head, int count) {
      with_rows(count, [&]<int M>(Size<M>) {
        add_listed_values<kPaired, M>(scores + head, q.stride, widened,
                                      ceil_div(keys.count, 1 + kPaired),
                                      {out.data + head * out.stride + column, out.stride});
      });
    });
  }
}

inline void score_index(const HeadQueries& q, const float* weights, const KeyList& keys,
                        float* scores, float* scratch) {
  (q.is_paired ? score_index_as<true> : score_index_as<false>)(q, weights, keys, scores, scratch);
}

inline void attend_listed(const HeadQueries& q, const KeyList& keys, int value_dim, Partial out,
                          float* scratch) {
  (q.is_paired ? attend_listed_as<true> : attend_listed_as<false>)(q, keys, value_dim, out,
                                                                   scratch);
}

inline void pool_keys(const PooledKey* group, int count, int width, float* out) {
  each_vector(width, [&](int c, auto io) {
    const auto gate = [&](int j) { return io.get(group[j].gates + c) + io.get(group[j].bias + c); };
    Vec top = splat(-kInfinity), total{}, sum{};
    for (int j = 0; j < count; j++) top = max(gate(j), top);
    for (int j = 0; j < count; j++) {
      const Vec weight = exp(gate(j) - top);
      total += weight;
      sum = fma(weight, io.get(group[j].key + c), sum);
    }
    io.put(out + c, sum / total);
  });
}

}  // namespace playhead::PLAYHEAD_ISA
