// The attention of paired_attention.h in bfloat16. Scores and sums stay float32.
#pragma once

#include "kernels/bfloat16.h"
#include "kernels/paired_attention.h"

namespace playhead::PLAYHEAD_ISA {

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

struct BFloat16Pairs {
  using Dots = BFloat16Dots;
  static constexpr bool kHidesByZero = false;  // Whether a weight of zero hides any value.

  static void keep(const HeadCache& cache, int slot, const float* key, const float* value) {
    store_in_pairs(cache, slot,
                   [&](int d, auto io) { return paired(io.get(key + d), io.get(value + d)); });
  }

  static void round_query(float* query, int dim) {
    each_vector(dim, [&](int d, auto io) {
      const Bits rounded = paired(io.get(query + d) * 1.44269504f, Vec{});
      io.put_halves(query + d / 2, rounded);
    });
  }

  // Turns each row's scores, which are powers of two, into words of weights at the row's start.
  // Keys that only other rows see weigh nothing. The rows advance together, to hide each other's
  // latency.
  template <int M>
  static PLAYHEAD_INLINE void weigh(const PairedPages&, float* scores, TileKeys<M> keys, float*,
                                    Partial out) {
    constexpr int kStep = 2 * kLanes;
    const KeyRange any = keys.of_any(), all = keys.of_all();
    const int first = any.begin / kStep * kStep, last = ceil_div(any.end, kStep) * kStep;
    Vec tops[M];
    for (Vec& top : tops) top = splat(-kInfinity);
    for (int i = first; i < last; i += kLanes) {
      if (i < all.begin || i + kLanes > all.end) {
        for (int m = 0; m < M; m++) {
          float* at = scores + m * kKeyBlock + i;
          store(at, keys.seen(m, i, load(at)));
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
        const Bits weights = paired(rough_exp2(load(row + i) - tops[m]),
                                    rough_exp2(load(row + i + kLanes) - tops[m]));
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

  static PLAYHEAD_INLINE Vec result(Bits sums, float) { return Vec(sums); }
};

}  // namespace playhead::PLAYHEAD_ISA
