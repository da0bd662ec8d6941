// Loops that do nothing but read, or nothing but multiply: what the real kernels are held against.
#pragma once

#include "kernels/dot.h"
#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

inline float read_only(const void* data, size_t bytes) {
  constexpr size_t kStreams = 4;  // One alone leaves the memory system waiting.
  const size_t stream = bytes / kStreams / sizeof(Vec) * sizeof(Vec);
  const char* from = static_cast<const char*>(data);
  Bits seen{};
  for (size_t i = 0; i < stream; i += sizeof(Vec)) {
    for (size_t s = 0; s < kStreams; s++) seen ^= read<Bits>(from + s * stream + i);
  }
  return sum_lanes(Vec(seen));
}

inline double multiply_only(int rounds, float* seed) {
  Vec sums[kAccumulators];
  const Vec a = splat(seed[0]), b = splat(seed[1]);
  for (int i = 0; i < kAccumulators; i++) sums[i] = splat(seed[0] + i);
  for (int round = 0; round < rounds; round++) {
    _Pragma("GCC unroll 24") for (Vec& sum : sums) sum = fma(sum, a, b);
  }
  for (const Vec& sum : sums) seed[0] += sum_lanes(sum);
  return 2.0 * rounds * kAccumulators * kLanes;
}

inline double dot_only(int rounds, float* two_floats) {
  Dot<4> dots[kAccumulators] = {};
  Ints inputs = Ints(splat(two_floats[0]));
  for (int round = 0; round < rounds; round++) {
    PLAYHEAD_UNROLL
    for (int i = 0; i < kAccumulators; i++) {
      keep_in_order(inputs);  // Or one product would serve them all.
      dots[i].add(Bits{} + 0x01020304, inputs);
    }
  }
  Ints total{};
  PLAYHEAD_UNROLL
  for (int i = 0; i < kAccumulators; i++) total += dots[i].total();
  two_floats[0] = float(sum_lanes(total));
  return 8.0 * kLanes * kAccumulators * rounds;
}

// `Dots` multiplies pairs of 16-bit numbers.
template <class Dots>
double pairs_only(int rounds, float* two_floats) {
  Bits sums[kAccumulators] = {}, inputs = Bits(splat(two_floats[0])), total{};
  for (int round = 0; round < rounds; round++) {
    PLAYHEAD_UNROLL
    for (Bits& sum : sums) {
      keep_in_order(inputs);
      Dots::add(sum, Bits{} + 0x3c003c00, inputs);
    }
  }
  PLAYHEAD_UNROLL
  for (const Bits& sum : sums) total += sum;
  two_floats[0] = float(sum_lanes(total));
  return 4.0 * kLanes * kAccumulators * rounds;
}

}  // namespace playhead::PLAYHEAD_ISA
