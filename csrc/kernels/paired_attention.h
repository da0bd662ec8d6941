// Attention by bfloat16 dot products, which take two numbers to a lane. Queries and weights are
// rounded to bfloat16, as the cache is; scores and sums stay float32.
//
// A page holds words of two numbers: values as [two positions][dim], then keys as
// [two dims][position]. A row adds its words in order, whichever rows are beside it.
#pragma once

#include "kernels/attention.h"
#include "kernels/bfloat16.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kPairs = kPageSize / 2;  // Of positions, in a page.

// Rounds two vectors to one of words, each with two neighbours.
PLAYHEAD_INLINE Bits paired(Vec first, Vec second) {
#if defined(PLAYHEAD_BF16) && defined(PLAYHEAD_AVX512)
  return Bits(_mm512_cvtne2ps_pbh(second, first));
#else
  BFloat16 halves[2 * kLanes];
  store(halves, first);
  store(halves + kLanes, second);
  return read<Bits>(halves);
#endif
}

// 2^x for x up to 0, to one part in ten thousand, which is enough for a result in bfloat16.
PLAYHEAD_INLINE Vec rough_exp2(Vec x) {
#if defined(PLAYHEAD_AVX512)
  const Vec part = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  const Vec whole = floor(x > -126.f ? x : Vec{}), part = x - whole;
#endif
  Vec series = fma(splat(0.07802455f), part, splat(0.22606716f));
  series = fma(fma(series, part, splat(0.69583356f)), part, splat(0.99992522f));
#if defined(PLAYHEAD_AVX512)
  return _mm512_maskz_scalef_ps(0xffff, series, x);
#else
  return x <= -126.f ? Vec{} : series * Vec((__builtin_convertvector(whole, Ints) + 127) << 23);
#endif
}

inline void store_paired(const HeadCache& cache, int slot, const float* key, const float* value) {
  const int dim = cache.dim, position = slot % kPageSize;
  BFloat16* page = static_cast<BFloat16*>(cache.data) + slot / kPageSize * cache.page_stride;
  BFloat16* values = page + position / 2 * 2 * dim + position % 2;
  BFloat16* keys = page + kPageSize * dim + 2 * position;
  each_vector(dim, [&](int d, auto io) {
    BFloat16 both[2 * kLanes];
    const Bits words = paired(io.get(key + d), io.get(value + d));
    std::memcpy(both, &words, sizeof both);
    // Half of a word at a time: another thread may be storing the position beside this one.
    for (int i = 0; i < min(kLanes, dim - d); i++) values[2 * (d + i)] = both[kLanes + i];
    for (int i = 0; i < min(kLanes, dim - d); i += 2) {
      std::memcpy(keys + (d + i) * kPageSize, both + i, 2 * sizeof(BFloat16));
    }
  });
}

// M rows by N vectors of running sums of products of words.
template <int M, int N>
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
      for (int n = 0; n < N; n++) BFloat16Dots::add(sums[m][n], columns[n], factor);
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

template <int M, int N>
__attribute__((noinline)) void score_pairs(const PairedPages& block, const float* queries,
                                           size_t stride, int position, float* scores) {
  const uint32_t* keys[N];
  PLAYHEAD_UNROLL
  for (int n = 0; n < N; n++) keys[n] = block.key(position + n * kLanes);
  PairedTile<M, N> tile;
  tile.each([](Bits& sum, int, int) { sum = Bits{}; });
  const auto add = [&](size_t d) __attribute__((always_inline)) {
    tile.add(queries + d, stride, [&](int n) { return read<Bits>(keys[n] + d * kPageSize); });
  };
  const size_t words = block.dim;
  if (block.end_cold) {
    constexpr int kPages = (N * kLanes + kPageSize - 1) / kPageSize;
    const uint32_t* upcoming[kPages];
    for (int p = 0; p < kPages; p++) upcoming[p] = block.upcoming(position, kPagesAhead + p);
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
};

// Turns each row's scores, which are powers of two, into words of weights at the row's start. Keys
// that only other rows see weigh nothing. The rows advance together, to hide each other's latency.
template <int M>
PLAYHEAD_INLINE void weigh_pairs(float* scores, TileKeys<M> keys, Partial out) {
  constexpr int kStep = 2 * kLanes;
  const KeyRange any = keys.of_any(), all = keys.of_all();
  const int first = any.begin / kStep * kStep, last = ceil_div(any.end, kStep) * kStep;
  Vec tops[M];
  for (Vec& top : tops) top = splat(-kInfinity);
  for (int i = first; i < last; i += kLanes) {
    if (i < all.begin || i + kLanes > all.end) {
      const Ints places = lane_numbers() + i;
      for (int m = 0; m < M; m++) {
        const auto [begin, end] = keys.rows[m];
        float* at = scores + m * kKeyBlock + i;
        store(at, Bits(places - begin) < uint32_t(end - begin) ? load(at) : splat(-kInfinity));
      }
    }
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) tops[m] = max(load(scores + m * kKeyBlock + i), tops[m]);
  }
  PLAYHEAD_UNROLL
  for (int m = 0; m < M; m++) {
    tops[m] = splat(keys.rows[m].begin < keys.rows[m].end ? max_lane(tops[m]) : 0);
  }
  Bits sums[M] = {};
  for (int i = first; i < last; i += kStep) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      float* row = scores + m * kKeyBlock;
      const Bits weights =
          paired(rough_exp2(load(row + i) - tops[m]), rough_exp2(load(row + i + kLanes) - tops[m]));
      store(row + i / 2, Vec(weights));
      BFloat16Dots::add(sums[m], weights, Bits{} + 0x3f803f80);
    }
  }
  PLAYHEAD_UNROLL
  for (int m = 0; m < M; m++) {
    float* totals = out.data + (m + 1) * out.stride - 2;
    totals[0] = tops[m][0] * 0.693147181f;  // As a power of e.
    totals[1] = sum_lanes(Vec(sums[m]));
  }
}

// A vector may run past a value's end, into the same page; those lanes are never read back.
template <int M, int N>
__attribute__((noinline)) void add_paired_strip(const PairedPages& block, const float* weights,
                                                TileKeys<M> keys, int column, Partial out) {
  const size_t dim = 2 * block.dim;
  PairedTile<M, N> tile;
  tile.each([](Bits& sum, int, int) { sum = Bits{}; });
  // A value that a row does not see is masked: it may hold anything, and zero times NaN is NaN.
  const auto add_ragged = [&](int pair) __attribute__((always_inline)) {
    const uint32_t* value = block.value(2 * pair) + column;
    tile.each([&](Bits& sum, int m, int i) __attribute__((always_inline)) {
      const uint32_t mask =
          keys.sees(m, 2 * pair) * 0xffffu | keys.sees(m, 2 * pair + 1) * ~0xffffu;
      const Bits factor = read<uint32_t>(weights + m * kKeyBlock + pair) + Bits{};
      BFloat16Dots::add(sum, read<Bits>(value + i) & mask, factor);
    });
  };
  const auto add = [&](int pair, const uint32_t* value) __attribute__((always_inline)) {
    tile.add(weights + pair, kKeyBlock, [&](int n) { return read<Bits>(value + n * kLanes); });
  };
  const int first_whole = ceil_div(keys.of_all().begin, 2), end_whole = keys.of_all().end / 2;
  int pair = keys.of_any().begin / 2;
  for (; pair < first_whole; pair++) add_ragged(pair);
  while (pair < end_whole) {
    const uint32_t* value = block.value(2 * pair) + column;
    const int page_end = min(end_whole, (pair | (kPairs - 1)) + 1);
    if (block.end_cold) {
      const uint32_t* upcoming =
          block.upcoming(2 * pair, block.end_cold - block.first_cold + kPagesAhead) +
          pair % kPairs * dim + column;
      for (; pair < page_end; pair++, value += dim, upcoming += dim) {
        PLAYHEAD_UNROLL
        for (int i = 0; i < N * kLanes; i += 16) __builtin_prefetch(upcoming + i);
        add(pair, value);
      }
    } else {
      for (; pair < page_end; pair++, value += dim) add(pair, value);
    }
  }
  for (const int end = ceil_div(keys.of_any().end, 2); pair < end; pair++) add_ragged(pair);
  tile.each(
      [&](Bits sum, int m, int i) { store(out.data + m * out.stride + column + i, Vec(sum)); });
}

template <int M>
void attend_paired_rows(const PairedPages& block, const float* queries, TileKeys<M> keys,
                        Partial out, float* scores) {
  const int dim = 2 * block.dim;
  const KeyRange any = keys.of_any();
  if (any.begin >= any.end) {
    std::memset(out.data, 0, M * out.stride * sizeof(float));
    return;
  }
  // The rows of the result hold the rounded queries until the scores are known.
  for (int m = 0; m < M; m++) {
    auto* rounded = reinterpret_cast<BFloat16*>(out.data + m * out.stride);
    each_vector(dim, [&](int d, auto io) {
      store(rounded + d, io.get(queries + m * dim + d) * 1.44269504f);
    });
  }
  in_strips<widest_paired(M)>(
      any.begin / kLanes, ceil_div(any.end, kLanes), [&]<int N>(Size<N>, int vector) {
        score_pairs<M, N>(block, out.data, out.stride, vector * kLanes, scores);
      });
  weigh_pairs(scores, keys, out);
  in_strips<widest_paired(M)>(0, ceil_div(dim, kLanes), [&]<int N>(Size<N>, int vector) {
    add_paired_strip<M, N>(block, scores, keys, vector * kLanes, out);
  });
}

inline void attend_paired(const HeadCache& cache, const QueryTile& tile, int block, Partial out,
                          float* scores) {
  const PairedPages pages{static_cast<const uint32_t*>(cache.data),
                          tile.pages + block * (kKeyBlock / kPageSize), cache.dim / 2,
                          cache.page_stride / 2, 0};
  in_query_tiles(pages, tile, block,
                 [&]<int M>(Size<M>, const PairedPages& own, int first, const KeyRange* keys) {
                   attend_paired_rows<M>(own, tile.queries + first * cache.dim, {keys},
                                         {out.data + first * out.stride, out.stride}, scores);
                 });
}

}  // namespace playhead::PLAYHEAD_ISA
