// A fixed rotation that spreads any large number of a row over hundreds of places. Applied to a
// linear's inputs and to each row of its weights, it leaves their products as they were, and lets
// one scale serve a whole row. It only adds and multiplies, in one order, so all tables agree.
#pragma once

#include "kernels/shuffle.h"

namespace playhead::PLAYHEAD_ISA {

// A row is turned in windows of this many, or of the largest power of two that it has. The last
// window ends with the row, and so may overlap the one before.
constexpr int kHadamardWindow = 512;

// Signs are flipped first, or a row with a mean would turn into one spike.
struct RandomSigns {
  alignas(64) float values[kHadamardWindow];
};
constexpr RandomSigns kRandomSigns = [] {
  RandomSigns signs{};
  uint64_t state = 1;
  for (float& sign : signs.values) {
    state = state * 6364136223846793005 + 1442695040888963407;
    sign = state >> 63 ? -1 : 1;
  }
  return signs;
}();

// The stages whose pairs are `Apart` or more lanes from each other, within one vector.
template <int Apart = 1>
PLAYHEAD_INLINE Vec mix_lanes(Vec v) {
  if constexpr (Apart == kLanes) {
    return v;
  } else {
    const Vec signs =
        shuffle(splat(1), splat(-1), [](int i) { return i & Apart ? kLanes + i : i; });
    return mix_lanes<2 * Apart>(fma(v, signs, shuffle(v, v, [](int i) { return i ^ Apart; })));
  }
}

// The stages among N vectors that are `apart` floats from each other. Each is read by source(i).
template <int N, class Source>
PLAYHEAD_INLINE void mix_vectors(float* window, int size, int apart, Source source) {
  for (int block = 0; block < size; block += N * apart) {
    for (int i = block; i < block + apart; i += kLanes) {
      Vec v[N];
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) v[n] = source(i + n * apart);
      PLAYHEAD_UNROLL
      for (int stage = 1; stage < N; stage *= 2) {
        PLAYHEAD_UNROLL
        for (int n = 0; n < N; n++) {
          if (n & stage) continue;
          const Vec a = v[n], b = v[n + stage];
          v[n] = a + b;
          v[n + stage] = a - b;
        }
      }
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) store(window + i + n * apart, v[n]);
    }
  }
}

// The Walsh-Hadamard transform of a window, scaled to keep its length. `size` is 64 or more.
inline void transform_window(float* window, int size, const float* signs) {
  const float norm = 1 / __builtin_sqrtf(float(size));
  const auto mixed = [&](int i) __attribute__((always_inline)) {
    const Vec v = load(window + i) * norm;
    return mix_lanes(signs ? v * load(signs + i) : v);
  };
  const auto plain = [&](int i) __attribute__((always_inline)) { return load(window + i); };
  constexpr int kFirst = kLanes == 8 ? 8 : 4;  // So that a whole window takes two passes.
  mix_vectors<kFirst>(window, size, kLanes, mixed);
  int apart = kFirst * kLanes;
  for (; apart * 8 <= size; apart *= 8) mix_vectors<8>(window, size, apart, plain);
  for (; apart < size; apart *= 2) mix_vectors<2>(window, size, apart, plain);
}

PLAYHEAD_INLINE int hadamard_window(int depth) {
  return min(kHadamardWindow, 1 << (31 - __builtin_clz(depth)));
}

// `depth` is a multiple of 32, and 64 or more.
inline void hadamard(float* row, int depth) {
  const int size = hadamard_window(depth);
  for (int first = 0; first < depth; first += size) {
    transform_window(row + min(first, depth - size), size, kRandomSigns.values);
  }
}

inline void undo_hadamard(float* row, int depth) {
  const int size = hadamard_window(depth);
  for (int first = (depth - 1) / size * size; first >= 0; first -= size) {
    float* window = row + min(first, depth - size);
    transform_window(window, size, nullptr);
    for (int i = 0; i < size; i++) window[i] *= kRandomSigns.values[i];
  }
}

}  // namespace playhead::PLAYHEAD_ISA
