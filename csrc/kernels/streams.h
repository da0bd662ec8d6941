// The vector work of hyper-connections.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

// Each sum has its own vector of partial sums, so the size of the tile changes no bits.
template <int kRows>
void dot_tile(const float* x, const float* weights, int count, int width, float* out, int stride) {
  const float* own[kStreamLogits];
  for (int i = 0; i < kStreamLogits; i++) own[i] = weights + size_t(min(i, count - 1)) * width;
  Vec sums[kRows][kStreamLogits] = {};
  each_vector(width, [&](int at, auto io) __attribute__((always_inline)) {
    PLAYHEAD_UNROLL for (int row = 0; row < kRows; row++) {
      const Vec values = io.get(x + size_t(row) * width + at);
      PLAYHEAD_UNROLL for (int i = 0; i < kStreamLogits; i++) {
        sums[row][i] = fma(values, io.get(own[i] + at), sums[row][i]);
      }
    }
  });
  PLAYHEAD_UNROLL for (int row = 0; row < kRows; row++) {
    PLAYHEAD_UNROLL for (int i = 0; i < kStreamLogits; i++) {
      if (i < count) out[row * stride + i] = sum_lanes(sums[row][i]);
    }
  }
}

inline void stream_logits(const float* x, int rows, const float* weights, int count, int width,
                          float* out, int stride) {
  constexpr int kRows = kAccumulators == 24 ? 6 : 2;  // The four weights need registers too.
  int row = 0;
  for (; row + kRows <= rows; row += kRows) {
    dot_tile<kRows>(x + size_t(row) * width, weights, count, width, out + row * stride, stride);
  }
  for (; row < rows; row++) {
    dot_tile<1>(x + size_t(row) * width, weights, count, width, out + row * stride, stride);
  }
}

inline void weighted_sum(const float* const* terms, const float* factors, int count, float* out,
                         int width) {
  each_vector(width, [&](int at, auto io) {
    Vec sum{};
    for (int i = 0; i < count; i++) sum = fma(splat(factors[i]), io.get(terms[i] + at), sum);
    io.put(out + at, sum);
  });
}

}  // namespace playhead::PLAYHEAD_ISA
