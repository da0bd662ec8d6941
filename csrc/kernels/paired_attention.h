// Attention by dot products that take two 16-bit numbers to a lane. Queries and weights are rounded
// as the cache is, by `Pairs`: that of bfloat16_attention.h or of integer_attention.h.
//
// A page holds words of two numbers: values as [two positions][dim], then keys as
// [two dims][position]. A row adds its words in order, whichever rows are beside it.
#pragma once

#include "kernels/attention.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kPairs = kPageSize / 2;  // Of positions, in a page.

// rounded(d, io) gives a vector of the key's numbers from `d` on, and then one of the value's.
template <class Rounded>
PLAYHEAD_INLINE void store_in_pairs(const HeadCache& cache, int slot, Rounded rounded) {
  const int dim = cache.dim, position = slot % kPageSize;
  uint16_t* page = static_cast<uint16_t*>(cache.data) + slot / kPageSize * cache.page_stride;
  uint16_t* values = page + position / 2 * 2 * dim + position % 2;
  uint16_t* keys = page + kPageSize * dim + 2 * position;
  each_vector(dim, [&](int d, auto io) {
    uint16_t both[2 * kLanes];
    const Bits words = rounded(d, io);
    std::memcpy(both, &words, sizeof both);
    // Half of a word at a time: another thread may be storing the position beside this one.
    for (int i = 0; i < min(kLanes, dim - d); i++) values[2 * (d + i)] = both[kLanes + i];
    for (int i = 0; i < min(kLanes, dim - d); i += 2) {
      std::memcpy(keys + (d + i) * kPageSize, both + i, 2 * sizeof(uint16_t));
    }
  });
}

// M rows by N vectors of running sums of products of words.
template <class Dots, int M, int N>
struct PairedTile {
  Bits sums[M][N];

  // Adds row m's word x[m * stride] times each column(n).
  template <class Column>
  PLAYHEAD_INLINE void add(const float* x, size_t stride, Column column) {
    Bits columns[N];
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) columns[n] = column(n);
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Bits factor = read<uint32_t>(x + m * stride) + Bits{};
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) Dots::add(sums[m][n], columns[n], factor);
    }
  }

  template <class Body>
  PLAYHEAD_INLINE void each(Body body) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) body(sums[m][n], m, n * kLanes);
    }
  }
};

// Its columns are all in registers, which leaves no room for 3 rows of 8.
constexpr int widest_paired(int rows) { return rows == 3 ? widest(4) : widest(rows); }

// As words, a page is one of float32s whose heads are half as wide.
using PairedPages = BlockPages<uint32_t>;

// AVX2 reads a page in several passes, and memory gives it a quarter more from whole pages in
// order. So its first tile fetches them so, at the pace of its reading and over half a block ahead.
constexpr bool kFetchesInOrder = kLanes == 8;

// What it fetches once it has read so many words of the block.
PLAYHEAD_INLINE const uint32_t* in_order(const PairedPages& block, int words) {
  const int half = kPageSize * block.dim;
  const unsigned at = words + (block.first_cold + block.end_cold + kPagesAhead) * half;
  const int page = at / (2 * half), beyond = page - block.end_cold;
  if (beyond >= block.next.count) return block.page(block.first_cold * kPageSize);
  return (beyond < 0 ? block.page(page * kPageSize) : block.next_page(beyond)) + at % (2 * half);
}

// Asks for the pages that the block before should have fetched, in case there was none.
PLAYHEAD_INLINE void fetch_start(const PairedPages& block) {
  const int end = min(block.end_cold, (block.first_cold + block.end_cold + kPagesAhead + 1) / 2);
  for (int page = block.first_cold; page < end; page++) {
    const uint32_t* start = block.page(page * kPageSize);
    for (int i = 0; i < 2 * kPageSize * block.dim; i += 16) __builtin_prefetch(start + i);
  }
}

template <class Dots, int M, int N>
__attribute__((noinline)) void score_pairs(const PairedPages& block, const float* queries,
                                           size_t stride, int position, float* scores) {
  const uint32_t* keys[N];
  PLAYHEAD_UNROLL
  for (int n = 0; n < N; n++) keys[n] = block.key(position + n * kLanes);
  PairedTile<Dots, M, N> tile;
  tile.each([](Bits& sum, int, int) { sum = Bits{}; });
  const auto add = [&](size_t d) __attribute__((always_inline)) {
    tile.add(queries + d, stride, [&](int n) { return read<Bits>(keys[n] + d * kPageSize); });
  };
  const size_t words = block.dim;
  if (block.end_cold) {
    constexpr int kPages = (N * kLanes + kPageSize - 1) / kPageSize;
    const uint32_t* upcoming[kPages];
    for (int p = 0; p < kPages; p++)
      upcoming[p] = kFetchesInOrder
                        ? in_order(block, (position / kPageSize + p - block.first_cold) *
                                              kPageSize * block.dim)
                        : block.upcoming(position, kPagesAhead + p);
    for (size_t d = 0; d < words; d++) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < kPages; p++) __builtin_prefetch(upcoming[p] + d * kPageSize);
      add(d);
    }
  } else {
    const uint32_t* later = block.later(position);
    for (size_t d = 0; d < words; d++) {
      __builtin_prefetch(later + d * kPageSize, 0, 2);
      add(d);
    }
  }
  tile.each(
      [&](Bits sum, int m, int i) { store(scores + m * kKeyBlock + position + i, Vec(sum)); });
}

// The keys of M rows. Both ends rise from row to row.
template <int M>
struct TileKeys {
  const KeyRange* rows;

  PLAYHEAD_INLINE KeyRange of_any() const { return {rows[0].begin, rows[M - 1].end}; }
  PLAYHEAD_INLINE KeyRange of_all() const { return {rows[M - 1].begin, rows[0].end}; }
  PLAYHEAD_INLINE bool sees(int m, int key) const {
    return key >= rows[m].begin && key < rows[m].end;
  }
  // A vector of a row's scores from `key` on, with minus infinity for those that it does not see.
  PLAYHEAD_INLINE Vec seen(int m, int key, Vec scores) const {
    const auto [begin, end] = rows[m];
    return Bits(lane_numbers() + (key - begin)) < uint32_t(end - begin) ? scores
                                                                        : splat(-kInfinity);
  }
};

// A vector may run past a value's end, into the same page; those lanes are never read back.
template <class Pairs, int M, int N>
__attribute__((noinline)) void add_paired_strip(const PairedPages& block, const float* weights,
                                                const float* units, TileKeys<M> keys, int column,
                                                Partial out) {
  const size_t dim = 2 * block.dim;
  PairedTile<typename Pairs::Dots, M, N> tile;
  tile.each([](Bits& sum, int, int) { sum = Bits{}; });
  // A value that a row does not see is masked: it may hold anything, and zero times NaN is NaN.
  const auto add_ragged = [&](int pair) __attribute__((always_inline)) {
    const uint32_t* value = block.value(2 * pair) + column;
    tile.each([&](Bits& sum, int m, int i) __attribute__((always_inline)) {
      const uint32_t mask =
          keys.sees(m, 2 * pair) * 0xffffu | keys.sees(m, 2 * pair + 1) * ~0xffffu;
      const Bits factor = read<uint32_t>(weights + m * kKeyBlock + pair) + Bits{};
      Pairs::Dots::add(sum, read<Bits>(value + i) & mask, factor);
    });
  };
  const auto add = [&](int pair, const uint32_t* value) __attribute__((always_inline)) {
    tile.add(weights + pair, kKeyBlock, [&](int n) { return read<Bits>(value + n * kLanes); });
  };
  const int first_whole = ceil_div(keys.of_all().begin, 2), end = ceil_div(keys.of_any().end, 2);
  const int end_whole = Pairs::kHidesByZero ? end : keys.of_all().end / 2;
  int pair = keys.of_any().begin / 2;
  for (; !Pairs::kHidesByZero && pair < first_whole; pair++) add_ragged(pair);
  while (pair < end_whole) {
    const uint32_t* value = block.value(2 * pair) + column;
    const int page_end = min(end_whole, (pair | (kPairs - 1)) + 1);
    if (block.end_cold) {
      const int cold = block.end_cold - block.first_cold;
      const uint32_t* upcoming =
          kFetchesInOrder
              ? in_order(block,
                         ((dim + column) * cold + (pair / kPairs - block.first_cold) * N * kLanes) *
                             kPairs)
              : block.upcoming(2 * pair, cold + kPagesAhead) + pair % kPairs * dim + column;
      const size_t step = kFetchesInOrder ? N * kLanes : dim;
      for (; pair < page_end; pair++, value += dim, upcoming += step) {
        PLAYHEAD_UNROLL
        for (int i = 0; i < N * kLanes; i += 16) __builtin_prefetch(upcoming + i);
        add(pair, value);
      }
    } else {
      for (; pair < page_end; pair++, value += dim) add(pair, value);
    }
  }
  for (; !Pairs::kHidesByZero && pair < end; pair++) add_ragged(pair);
  tile.each([&](Bits sum, int m, int i) {
    store(out.data + m * out.stride + column + i, Pairs::result(sum, units[m]));
  });
}

template <class Pairs, int M>
void attend_paired_rows(const PairedPages& block, const float* queries, TileKeys<M> keys,
                        Partial out, float* scores) {
  const int dim = 2 * block.dim;
  const KeyRange any = keys.of_any();
  if (any.begin >= any.end) {
    std::memset(out.data, 0, M * out.stride * sizeof(float));
    return;
  }
  if (kFetchesInOrder) fetch_start(block);
  float units[M];
  for (int m = 0; m < M; m++) units[m] = queries[m * dim + dim / 2];
  in_strips<widest_paired(M)>(
      any.begin / kLanes, ceil_div(any.end, kLanes), [&]<int N>(Size<N>, int vector) {
        score_pairs<typename Pairs::Dots, M, N>(block, queries, dim, vector * kLanes, scores);
      });
  Pairs::weigh(block, scores, keys, units, out);
  in_strips<widest_paired(M)>(0, ceil_div(dim, kLanes), [&]<int N>(Size<N>, int vector) {
    add_paired_strip<Pairs, M, N>(block, scores, units, keys, vector * kLanes, out);
  });
}

template <class Pairs>
void attend_in_pairs(const HeadCache& cache, const QueryTile& tile, int block, Partial out,
                     float* scores) {
  const PairedPages pages{static_cast<const uint32_t*>(cache.data),
                          tile.pages + block * (kKeyBlock / kPageSize), cache.dim / 2,
                          cache.page_stride / 2, 0};
  in_query_tiles<kFetchesInOrder>(
      pages, tile, block,
      [&]<int M>(Size<M>, const PairedPages& own, int first, const KeyRange* keys) {
        attend_paired_rows<Pairs, M>(own, tile.queries + first * cache.dim, {keys},
                                     {out.data + first * out.stride, out.stride}, scores);
      });
}

}  // namespace playhead::PLAYHEAD_ISA
