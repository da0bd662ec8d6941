// From floats to small integers: inputs at each step, and weights at load.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

constexpr int kBlockVectors = kBlockInputs / kLanes;

// The low byte of each lane. On x86, GCC would move them one by one.
PLAYHEAD_INLINE void store_bytes(int8_t* to, const Ints (&values)[kBlockVectors]) {
#if defined(PLAYHEAD_AVX2)
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(__m256i(values[0]), __m256i(values[1])),
                         _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3])));
  const Ints ordered = __builtin_shufflevector(Ints(bytes), Ints{}, 0, 4, 1, 5, 2, 6, 3, 7);
  std::memcpy(to, &ordered, sizeof ordered);
#else
  for (int i = 0; i < kBlockVectors; i++) {
#if defined(PLAYHEAD_AVX512)
    const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values[i]));
#else
    const LaneBytes bytes = __builtin_convertvector(values[i], LaneBytes);
#endif
    std::memcpy(to + i * kLanes, &bytes, sizeof bytes);
  }
#endif
}

PLAYHEAD_INLINE void round_block(const float* from, const float* scales, InputBlock& out) {
  // Compared as integers, under which a NaN is largest and so reaches the scale.
  Vec x[kBlockVectors];
  Ints sizes{};
  PLAYHEAD_UNROLL
  for (int i = 0; i < kBlockVectors; i++) {
    x[i] = scales ? load(from + i * kLanes) * load(scales + i * kLanes) : load(from + i * kLanes);
    const Ints size = Ints(x[i]) & 0x7fffffff;
    sizes = size > sizes ? size : sizes;
  }
  const int32_t bits = max_lane(sizes);
  const float largest = read<float>(&bits);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  Ints values[kBlockVectors];
  Bits sums{};  // Of all the values, plus 2^16 times that of their first half.
  PLAYHEAD_UNROLL
  for (int i = 0; i < kBlockVectors; i++) {
    values[i] = Ints(Bits(x[i] * inverse + kRounder) - Bits(splat(kRounder)));
    sums += Bits(values[i]) * (i < kBlockVectors / 2 ? 0x10001 : 1);
  }
  store_bytes(out.values, values);
  out.scale = largest * (1.f / 127);
  const uint32_t both = sum_lanes(sums);
  out.minus_sum = -int16_t(both);
  out.minus_half_sum = -int16_t((both + 0x8000) >> 16);
  out.offset = float(kOffsetZero * out.minus_sum) * out.scale;
}

inline void round_to_blocks(const PackedMatrix& matrix, const float* x, InputBlock* out) {
  const float* scales = matrix.input_scales;
  const int plain = matrix.order ? 0 : matrix.inputs / kBlockInputs * kBlockInputs;
  for (int first = 0; first < plain; first += kBlockInputs) {
    round_block(x + first, scales ? scales + first : nullptr, *out++);
  }
  for (int first = plain; first < matrix.depth; first += kBlockInputs) {
    float gathered[kBlockInputs];
    for (int i = 0; i < kBlockInputs; i++) {
      const int input = matrix.order ? matrix.order[first + i] : first + i;
      const bool padding = input < 0 || input >= matrix.inputs;
      gathered[i] = padding ? 0 : scales ? x[input] * scales[input] : x[input];
    }
    round_block(gathered, nullptr, *out++);
  }
}

// One block of weights in each lane.
struct WeightBlocks {
  Vec weights[kBlockInputs];
  float middle;

  PLAYHEAD_INLINE Vec level(int i, Vec inverse) const {
    const Vec level = max((weights[i] * inverse + kRounder) - kRounder, splat(-middle));
    return level < middle - 1 ? level : splat(middle - 1);
  }

  // Tries several levels for the largest weight, fits each a scale by least squares, and keeps the
  // best. Its sign goes into the scale, so that it gets the side with one level more. Errors on
  // large weights count for more, or the fit would shrink them all.
  PLAYHEAD_INLINE Vec best_scale(int tries) const {
    Vec peak{}, mean_square{};
    for (const Vec& w : weights) {
      peak = w * w > peak * peak ? w : peak;
      mean_square = fma(w, w * (1.f / kBlockInputs), mean_square);
    }
    Vec importance[kBlockInputs];
    const Vec unit = 1.f / (mean_square + 1e-30f);
    for (int i = 0; i < kBlockInputs; i++)
      importance[i] = fma(weights[i], weights[i] * unit, splat(1));
    Vec best = peak / -middle, best_gain{};
    for (int t = 0; t < tries; t++) {
      const Vec inverse = peak != 0 ? -(middle + 0.4f * (t - tries / 2)) / peak : Vec{};
      Vec products{}, squares{};
      for (int i = 0; i < kBlockInputs; i++) {
        const Vec q = level(i, inverse), weighted = q * importance[i];
        products = fma(weighted, weights[i], products);
        squares = fma(weighted, q, squares);
      }
      const Vec scale = products / max(squares, splat(1.f)), gain = scale * products;
      best = gain > best_gain ? scale : best;
      best_gain = max(gain, best_gain);
    }
    return best;
  }
};

inline void round_weights(const float* weights, int blocks, int bits, uint8_t* values,
                          float* scales) {
  for (int first = 0; first < blocks; first += kLanes) {
    const int lanes = min(kLanes, blocks - first);
    WeightBlocks some{{}, float(1 << (bits - 1))};
    for (int lane = 0; lane < lanes; lane++) {
      const float* from = weights + size_t(first + lane) * kBlockInputs;
      for (int i = 0; i < kBlockInputs; i++) some.weights[i][lane] = from[i];
    }
    const Vec exact = some.best_scale(bits == 4 ? 5 : 1);
    Half halves[kLanes];
    for (int lane = 0; lane < kLanes; lane++) narrow(exact[lane], halves + lane);
    const Vec scale = load(halves), inverse = scale != 0 ? 1.f / scale : Vec{};
    Ints levels[kBlockInputs];
    for (int i = 0; i < kBlockInputs; i++) {
      levels[i] = __builtin_convertvector(some.level(i, inverse) + some.middle, Ints);
    }
    for (int lane = 0; lane < lanes; lane++) {
      const float* from = weights + size_t(first + lane) * kBlockInputs;
      Vec nan_if_any{};
      for (int i = 0; i < kBlockInputs; i += kLanes) nan_if_any += load(from + i) * 0.f;
      scales[first + lane] = scale[lane] + sum_lanes(nan_if_any);
      uint8_t* to = values + size_t(first + lane) * kBlockInputs;
      for (int i = 0; i < kBlockInputs; i++) to[i] = uint8_t(levels[i][lane]);
    }
  }
}

}  // namespace playhead::PLAYHEAD_ISA
