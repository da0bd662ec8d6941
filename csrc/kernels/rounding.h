// From floats to small integers: inputs at each step, and weights at load.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

PLAYHEAD_INLINE void round_block(const float* x, InputBlock& out) {
  // Compared as integers, under which a NaN is largest and so reaches the scale.
  Ints sizes{};
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Ints size = Ints(load(x + i)) & 0x7fffffff;
    sizes = size > sizes ? size : sizes;
  }
  const int32_t bits = max_lane(sizes);
  const float largest = read<float>(&bits);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  Bits sums{};
  for (int i = 0; i < kBlockInputs; i += kLanes) {
    const Bits values = Bits(load(x + i) * inverse + kRounder) - Bits(splat(kRounder));
    const LaneBytes bytes = __builtin_convertvector(values, LaneBytes);
    std::memcpy(out.values + i, &bytes, sizeof bytes);
    sums -= values;
  }
  out.scale = largest * (1.f / 127);
  out.minus_sum = int16_t(sum_lanes(sums));
}

inline void round_inputs(const PackedMatrix& matrix, const float* x, InputBlock* out) {
  for (int first = 0; first < matrix.depth; first += kBlockInputs, out++) {
    if (!matrix.order && first + kBlockInputs <= matrix.inputs) {
      round_block(x + first, *out);
      continue;
    }
    float gathered[kBlockInputs];
    for (int i = 0; i < kBlockInputs; i++) {
      const int input = matrix.order ? matrix.order[first + i] : first + i;
      gathered[i] = input >= 0 && input < matrix.inputs ? x[input] : 0;
    }
    round_block(gathered, *out);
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
  // best. Its sign goes into the scale, so that it gets the side with one level more.
  PLAYHEAD_INLINE Vec best_scale(int tries) const {
    Vec peak{};
    for (const Vec& w : weights) peak = w * w > peak * peak ? w : peak;
    Vec best = peak / -middle, best_gain{};
    for (int t = 0; t < tries; t++) {
      const Vec inverse = peak != 0 ? -(middle + 0.2f * (t - tries / 2)) / peak : Vec{};
      Vec products{}, squares{};
      for (int i = 0; i < kBlockInputs; i++) {
        const Vec q = level(i, inverse);
        products = fma(q, weights[i], products);
        squares = fma(q, q, squares);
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
    const Vec exact = some.best_scale(bits == 4 ? 15 : 3);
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
