// The attention of paired_attention.h in 16-bit integers, whose dot products every x86 table has.
// Its sums are exact, so each side is scaled until a sum just fits in 32 bits.
//
// A position's key and its value each have a scale that is a power of two. Their exponents take the
// lowest two bits of the key's first eight numbers, so a page is as large as one of float16.
#pragma once

#include "kernels/paired_attention.h"
#include "kernels/rotated.h"

namespace playhead::PLAYHEAD_ISA {

struct IntegerPairs {
  using Dots = ShortDots;
  static constexpr bool kHidesByZero = true;

  // A score is at most the product of two lengths. Rounding adds under 64 to each.
  static constexpr float kQueryLength = 32700, kKeyLength = 65400;
  // A block's result is at most its largest value times the sum of its weights.
  static constexpr float kLargestValue = 8191, kWeightsSum = 0x1p18f - kKeyBlock;
  static constexpr int kExponentWords = kLeastIntegerDim / 2;
  static constexpr uint32_t kNotFinite = 255;

  struct Sizes {
    float largest, length;  // The latter is not finite unless every number is.
  };

  static PLAYHEAD_INLINE Sizes sizes_of(const float* row, int dim) {
    Vec largest{}, squares{};
    each_vector(dim, [&](int d, auto io) {
      const Vec v = io.get(row + d);
      largest = max(max(v, -v), largest);
      squares = fma(v, v, squares);
    });
    return {max_lane(largest), __builtin_sqrtf(sum_lanes(squares))};
  }

  // The biased exponent of the next power of two. Squares of smaller numbers would vanish.
  static PLAYHEAD_INLINE uint32_t exponent_above(float scale) {
    return max(int(read<uint32_t>(&scale) >> 23) + 1, 127 - 60);
  }
  static PLAYHEAD_INLINE float inverse_power(uint32_t exponent) {
    const uint32_t bits = (254 - exponent) << 23;
    return read<float>(&bits);
  }

  // Rounds two vectors to one of words, each with two neighbours.
  static PLAYHEAD_INLINE Bits words(Vec first, Vec second) {
#if defined(PLAYHEAD_AVX2)
    return Bits(_mm256_permute4x64_epi64(
        _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second)), 0xd8));
#else
    return Bits(shuffle(HalfBits(first + kRounder), HalfBits(second + kRounder),
                        [](int i) { return 2 * i; }));
#endif
  }

  static void keep(const HeadCache& cache, int slot, const float* key, const float* value) {
    const Sizes of_key = sizes_of(key, cache.dim), of_value = sizes_of(value, cache.dim);
    const bool is_finite = of_key.length + of_value.length < kInfinity;
    const float key_size = of_key.length > 2 * of_key.largest ? of_key.length : 2 * of_key.largest;
    const uint32_t key_exponent = is_finite ? exponent_above(key_size / kKeyLength) : 127;
    const uint32_t value_exponent =
        is_finite ? exponent_above(of_value.largest / kLargestValue) : 127;
    const float key_factor = inverse_power(key_exponent);
    const float value_factor = inverse_power(value_exponent);
    const uint32_t exponents[] = {is_finite ? key_exponent : kNotFinite, value_exponent};
    store_in_pairs(cache, slot, [&](int d, auto io) {
      Vec numbers = io.get(key + d) * key_factor;
      if (d < kLeastIntegerDim) {  // The nearest numbers that end in the exponents' bits.
        const Ints places = lane_numbers() + d, shifts = places & 6;
        const Bits own = (places & 1) == 0 ? Bits{} + exponents[0] : Bits{} + exponents[1];
        const Vec ends = __builtin_convertvector(Ints(own >> Bits(shifts) & 3), Vec);
        const Vec fours = ((numbers - ends) * 0.25f + kRounder) - kRounder;
        numbers = places < kLeastIntegerDim ? fours * 4.f + ends : numbers;
      }
      return words(numbers, io.get(value + d) * value_factor);
    });
  }

  // The float after its words is what a score is multiplied by, to give a power of two.
  static void round_query(float* query, int dim) {
    const float scale = sizes_of(query, dim).length * (1 / kQueryLength) + 0x1p-60f;
    const float inverse = 1 / scale;
    each_vector(dim, [&](int d, auto io) {
      const Bits rounded = words(io.get(query + d) * inverse, Vec{});
      io.put_halves(query + d / 2, rounded);
    });
    query[dim / 2] = scale * 1.44269504f + (scale - scale);  // NaN, if it is not finite.
  }

  // Turns each x of up to 0 into 2^x, to one part in ten thousand. That is 0 below -126.5, and
  // keeps NaN. The vectors advance together, to hide each other's latency.
  template <int N>
  static PLAYHEAD_INLINE void exp2(Vec (&x)[N]) {
    Vec least = splat(-127), whole[N], series[N];
    keep_in_order(least);  // Or GCC compares and blends, where one instruction would do.
    const auto each = [](auto step) __attribute__((always_inline)) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) step(n);
    };
    each([&](int n) { x[n] = max(least, x[n]); });
    each([&](int n) { whole[n] = x[n] + (kRounder + 127); });
    each([&](int n) { x[n] -= whole[n] - (kRounder + 127); });
    each([&](int n) { series[n] = fma(splat(0.05517167f), x[n], splat(0.24261113f)); });
    each([&](int n) { series[n] = fma(series[n], x[n], splat(0.69326099f)); });
    each([&](int n) { series[n] = fma(series[n], x[n], splat(0.99992807f)); });
    each([&](int n) { x[n] = series[n] * Vec(Bits(whole[n]) << 23); });
  }

  struct Scales {
    Vec keys, values;
  };

  // Those of a position that was never written may be anything, but the values' is finite.
  static PLAYHEAD_INLINE Scales scales_at(const PairedPages& block, int position) {
    const uint32_t* key = block.key(position);
    Bits both{};
    PLAYHEAD_UNROLL
    for (int i = 0; i < kExponentWords; i++) {
      both |= (read<Bits>(key + i * kPageSize) & 0x30003) << 2 * i;
    }
    const Vec keys = Vec(both << 23), values = Vec(both >> 16 << 23);
    return {fma(keys, Vec{}, keys), values < 0x1p127f ? values : Vec{}};
  }

  // As BFloat16Pairs::weigh. A weight also takes on its value's scale, and `units` become what the
  // rows' results are multiplied by.
  template <int M>
  static PLAYHEAD_INLINE void weigh(const PairedPages& block, float* scores, TileKeys<M> keys,
                                    float* units, Partial out) {
    const KeyRange any = keys.of_any(), all = keys.of_all();
    const int first = any.begin / kLanes * kLanes, last = ceil_div(any.end, kLanes) * kLanes;
    Vec value_scales[kKeyBlock / kLanes], tops[M];
    for (Vec& top : tops) top = splat(-kInfinity);
    for (int i = first; i < last; i += kLanes) {
      const Scales scales = scales_at(block, i);
      value_scales[i / kLanes] = scales.values;
      const auto scale_scores = [&](auto hide) __attribute__((always_inline)) {
        PLAYHEAD_UNROLL
        for (int m = 0; m < M; m++) {
          float* at = scores + m * kKeyBlock + i;
          const Vec seen = hide(m, __builtin_convertvector(read<Ints>(at), Vec) * scales.keys);
          store(at, seen);
          tops[m] = max(seen, tops[m]);
        }
      };
      if (i < all.begin || i + kLanes > all.end) {
        scale_scores([&](int m, Vec all_scores) { return keys.seen(m, i, all_scores); });
      } else {
        scale_scores([](int, Vec all_scores) { return all_scores; });
      }
    }
    float factors[M];
    for (int m = 0; m < M; m++) {
      float* row = scores + m * kKeyBlock;
      const float top = keys.rows[m].begin < keys.rows[m].end ? max_lane(tops[m]) : 0;
      const float unit = units[m];
      Vec sums{}, scaled_sums{}, largest{};
      in_strips<4>(first / kLanes, last / kLanes,
                   [&]<int N>(Size<N>, int vector) __attribute__((always_inline)) {
                     float* at = row + vector * kLanes;
                     Vec weights[N];
                     PLAYHEAD_UNROLL
                     for (int n = 0; n < N; n++) weights[n] = (load(at + n * kLanes) - top) * unit;
                     exp2(weights);
                     PLAYHEAD_UNROLL
                     for (int n = 0; n < N; n++) {
                       const Vec scaled = weights[n] * value_scales[vector + n];
                       store(at + n * kLanes, scaled);
                       sums += weights[n];
                       scaled_sums += scaled;
                       largest = max(scaled, largest);
                     }
                   });
      float* totals = out.data + (m + 1) * out.stride - 2;
      totals[0] = top * unit * 0.693147181f;  // As a power of e.
      totals[1] = sum_lanes(sums);
      const float by_sum = sum_lanes(scaled_sums) * (1 / kWeightsSum);
      const float by_largest = max_lane(largest) * (1.f / 32767);
      units[m] = by_largest > by_sum ? by_largest : by_sum;
      factors[m] = inverse_scale(units[m]);
    }
    for (int m = 0; m < M; m++) {
      float* row = scores + m * kKeyBlock;
      const float factor = factors[m];
      int i = first;
      for (; i + kLanes < last; i += 2 * kLanes) {
        const Bits both = words(load(row + i) * factor, load(row + i + kLanes) * factor);
        std::memcpy(row + i / 2, &both, sizeof both);
      }
      if (i == last) continue;
      const Bits one = words(load(row + i) * factor, Vec{});
      std::memcpy(row + i / 2, &one, sizeof one / 2);
    }
  }

  static PLAYHEAD_INLINE Vec result(Bits sums, float unit) {
    return __builtin_convertvector(Ints(sums), Vec) * unit;
  }
};

}  // namespace playhead::PLAYHEAD_ISA
