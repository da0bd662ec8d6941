// Kernels that read and write one row.
#pragma once

#include "kernels/math.h"

namespace playhead::PLAYHEAD_ISA {

inline void add(const float* a, const float* b, float* out, int count) {
  each_vector(count, [&](int i, auto io) { io.put(out + i, io.get(a + i) + io.get(b + i)); });
}

inline void multiply(const float* a, const float* b, float* out, int count) {
  each_vector(count, [&](int i, auto io) { io.put(out + i, io.get(a + i) * io.get(b + i)); });
}

inline float dot(const float* a, const float* b, int count) {
  Vec sums{};
  each_vector(count, [&](int i, auto io) { sums = fma(io.get(a + i), io.get(b + i), sums); });
  return sum_lanes(sums);
}

// activate(min(gate, limit)) * clamp(up, -limit, limit). A NaN stays one.
template <Vec (*activate)(Vec)>
void gated(const float* gate, const float* up, float limit, float* out, int count) {
  const Vec most = splat(limit);
  each_vector(count, [&](int i, auto io) {
    const Vec g = io.get(gate + i), u = io.get(up + i);
    io.put(out + i, activate(most < g ? most : g) * max(-most, most < u ? most : u));
  });
}

inline void rms_norm(const float* x, const float* weight, float eps, float* out, int count) {
  const float scale = 1.f / __builtin_sqrtf(dot(x, x, count) / count + eps);
  each_vector(count,
              [&](int i, auto io) { io.put(out + i, io.get(x + i) * scale * io.get(weight + i)); });
}

inline void layer_norm(const float* x, const float* weight, const float* bias, float eps,
                       float* out, int count) {
  Vec sums{};
  each_vector(count, [&](int i, auto io) { sums += io.get(x + i); });
  const float mean = sum_lanes(sums) / count;
  each_vector(count, [&](int i, auto io) { io.put(out + i, io.get(x + i) - mean); });
  const float scale = 1.f / __builtin_sqrtf(dot(out, out, count) / count + eps);
  each_vector(count, [&](int i, auto io) {
    io.put(out + i, fma(io.get(out + i) * scale, io.get(weight + i), io.get(bias + i)));
  });
}

// Rotates each pair (i, i + dim / 2) of one head.
inline void rotate(const float* x, const float* cos_sin, float* out, int dim) {
  const int half = dim / 2;
  each_vector(half, [&](int i, auto io) {
    const Vec a = io.get(x + i), b = io.get(x + half + i);
    const Vec cos = io.get(cos_sin + i), sin = io.get(cos_sin + half + i);
    io.put(out + i, a * cos - b * sin);
    io.put(out + half + i, b * cos + a * sin);
  });
}

}  // namespace playhead::PLAYHEAD_ISA
