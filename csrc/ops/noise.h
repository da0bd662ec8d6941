// The sampler's noise, which is keyed by a request's seed, a position and a token id.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace playhead {

// SplitMix64's output at step `position` from `seed`.
inline uint64_t noise_key(uint64_t seed, int position) {
  uint64_t x = seed + (uint64_t(position) + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// One id's exponential noise. kernels/sample.h computes the same for a vector of ids.
inline float noise_of(uint64_t key, int id) {
  const auto scramble = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  };
  const uint32_t bits = scramble(scramble(uint32_t(id) + uint32_t(key)) ^ uint32_t(key >> 32));
  return -std::log1p(-std::min((float(bits >> 1) + 0.5f) * 0x1p-31f, 1.f - 0x1p-24f));
}

}  // namespace playhead
