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
    for (size_t d = 0; d < words; d++) add(d);
  }
  tile.each(
      [&](Bits sum, int m, int i) { store(scores + m * kKeyBlock + position + i, Vec(sum)); });
}

// Turns one row's scores, which are powers of two, into words of weights at the row's start.
// Writes the largest score, as a power of e, and the sum of the rounded weights to `totals`.
PLAYHEAD_INLINE void weigh_pairs(float* scores, KeyRange keys, float* totals) {
  constexpr int kStep = 2 * kLanes;
  const int first = keys.begin / kStep * kStep, last = ceil_div(keys.end, kStep) * kStep;
  for (int i = first; i < keys.begin; i++) scores[i] = -kInfinity;
  for (int i = keys.end; i < last; i++) scores[i] = -kInfinity;
  Vec tops = splat(-kInfinity);
  for (int i = first; i < last; i += kStep) {
    tops = max(max(load(scores + i), load(scores + i + kLanes)), tops);
  }
  const float top = max_lane(tops);
  Bits sums{};
  for (int i = first; i < last; i += kStep) {
    const Bits weights =
        paired(rough_exp2(load(scores + i) - top), rough_exp2(load(scores + i + kLanes) - top));
    store(scores + i / 2, Vec(weights));
    BFloat16Dots::add(sums, weights, Bits{} + 0x3f803f80);
  }
  totals[0] = top * 0.693147181f;
  totals[1] = sum_lanes(Vec(sums));
}

// Where `keys` has half of a word, the other half is masked: it may hold anything, even NaN.
// A vector may run past a value's end, into the same page; those lanes are never read back.
template <int M, int N>
__attribute__((noinline)) void add_paired_strip(const PairedPages& block, const float* weights,
                                                KeyRange keys, int column, Partial out) {
  const size_t dim = 2 * block.dim;
  float* sums = out.data + column;
  PairedTile<M, N> tile;
  tile.each([&](Bits& sum, int m, int i) { sum = Bits(load(sums + m * out.stride + i)); });
  const auto add = [&](int pair, const uint32_t* value, uint32_t mask)
                       __attribute__((always_inline)) {
                         tile.add(weights + pair, kKeyBlock,
                                  [&](int n) { return read<Bits>(value + n * kLanes) & mask; });
                       };
  int pair = keys.begin / 2;
  if (keys.begin % 2) {
    add(pair, block.value(2 * pair) + column, 0xffff0000);
    pair++;
  }
  for (const int end = keys.end / 2; pair < end;) {
    const uint32_t* value = block.value(2 * pair) + column;
    const int page_end = min(end, (pair | (kPairs - 1)) + 1);
    if (block.end_cold) {
      const uint32_t* upcoming =
          block.upcoming(2 * pair, block.end_cold - block.first_cold + kPagesAhead) +
          pair % kPairs * dim + column;
      for (; pair < page_end; pair++, value += dim, upcoming += dim) {
        PLAYHEAD_UNROLL
        for (int i = 0; i < N * kLanes; i += 16) __builtin_prefetch(upcoming + i);
        add(pair, value, ~0u);
      }
    } else {
      for (; pair < page_end; pair++, value += dim) add(pair, value, ~0u);
    }
  }
  if (keys.end % 2) add(pair, block.value(2 * pair) + column, 0xffff);
  tile.each([&](Bits sum, int m, int i) { store(sums + m * out.stride + i, Vec(sum)); });
}

template <int M>
void add_pairs(const PairedPages& block, const float* weights, KeyRange keys, Partial out) {
  if (keys.begin >= keys.end) return;
  in_strips<widest_paired(M)>(0, ceil_div(2 * block.dim, kLanes), [&]<int N>(Size<N>, int vector) {
    add_paired_strip<M, N>(block, weights, keys, vector * kLanes, out);
  });
}

// Both ends of `keys` rise from row to row.
template <int M>
void attend_paired_rows(const PairedPages& block, const float* queries, const KeyRange* keys,
                        Partial out, float* scores) {
  const int dim = 2 * block.dim;
  const KeyRange all{keys[0].begin, keys[M - 1].end};
  if (all.begin < all.end) {
    // The rows of the result hold the rounded queries until the scores are known.
    for (int m = 0; m < M; m++) {
      auto* rounded = reinterpret_cast<BFloat16*>(out.data + m * out.stride);
      each_vector(dim, [&](int d, auto io) {
        store(rounded + d, io.get(queries + m * dim + d) * 1.44269504f);
      });
    }
    in_strips<widest_paired(M)>(
        all.begin / kLanes, ceil_div(all.end, kLanes), [&]<int N>(Size<N>, int vector) {
          score_pairs<M, N>(block, out.data, out.stride, vector * kLanes, scores);
        });
  }
  std::memset(out.data, 0, M * out.stride * sizeof(float));
  for (int m = 0; m < M; m++) {
    if (keys[m].begin >= keys[m].end) continue;
    weigh_pairs(scores + m * kKeyBlock, keys[m], out.data + (m + 1) * out.stride - 2);
  }

  // Rows take their ragged ends alone, as in `attend_rows`. No word that a row sees whole is cut.
  KeyRange shared{keys[M - 1].begin, keys[0].end};
  if (shared.begin > all.begin) shared.begin += shared.begin % 2;
  if (shared.end < all.end) shared.end -= shared.end % 2;
  shared.end = max(shared.begin, shared.end);
  const auto add_alone = [&](int m, KeyRange range) {
    add_pairs<1>(block, scores + m * kKeyBlock, range, {out.data + m * out.stride, out.stride});
  };
  for (int m = 0; m < M; m++) add_alone(m, {keys[m].begin, min(keys[m].end, shared.begin)});
  add_pairs<M>(block, scores, shared, out);
  for (int m = 0; m < M; m++) add_alone(m, {shared.end, keys[m].end});
}

inline void attend_paired(const HeadCache& cache, const QueryTile& tile, int block, Partial out,
                          float* scores) {
  const PairedPages pages{static_cast<const uint32_t*>(cache.data),
                          tile.pages + block * (kKeyBlock / kPageSize), cache.dim / 2,
                          cache.page_stride / 2, 0};
  in_query_tiles(pages, tile, block,
                 [&]<int M>(Size<M>, const PairedPages& own, int first, const KeyRange* keys) {
                   attend_paired_rows<M>(own, tile.queries + first * cache.dim, keys,
                                         {out.data + first * out.stride, out.stride}, scores);
                 });
}

}  // namespace playhead::PLAYHEAD_ISA
