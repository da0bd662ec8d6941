// FP8 (e4m3) as a type of the KV cache.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

enum class Float8 : uint8_t {};
// The same bytes, loaded as 1 / kFloat8Factor of their values, which saves a multiplication.
enum class ReducedFloat8 : uint8_t {};

constexpr float kLargestFloat8 = 448;

// The bits are moved to their places in a float16. Its exponent's further bit, which the sign fills
// at first, is then set only by the carry out of a NaN's seven ones.
PLAYHEAD_INLINE Vec load(const ReducedFloat8* from) {
  typedef int16_t Signed __attribute__((vector_size(kLanes * 2)));
#if defined(PLAYHEAD_AVX512)
  const auto widened = Signed(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(PLAYHEAD_AVX2)
  const auto widened = Signed(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  const auto widened = __builtin_convertvector(read<LaneBytes>(from), Signed);
#endif
  const LaneShorts moved = LaneShorts(widened) << 7, halves = moved ^ ((moved + 0x80) & 0x4000);
  return load(reinterpret_cast<const Half*>(&halves));
}

PLAYHEAD_INLINE Vec load(const Float8* from) {
  return load(reinterpret_cast<const ReducedFloat8*>(from)) * kFloat8Factor;
}

// Rounds to the nearest, ties to even, and saturates. What is not finite becomes NaN.
PLAYHEAD_INLINE void store(Float8* to, Vec v) {
  const Vec size = max(v, -v), capped = size < kLargestFloat8 ? size : splat(kLargestFloat8);
  const Bits bits = Bits(capped) & 0x7fffffff;
  const Bits normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Bits tiny = Bits(capped + 0x1p14f) & 15;  // The sum's last place is worth 2^-9.
  const Bits code = size < 0x1p-6f ? tiny : size < kInfinity ? normal : Bits{} + 0x7f;
  const auto bytes = __builtin_convertvector(code | (Bits(v) >> 24 & 0x80), LaneBytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

}  // namespace playhead::PLAYHEAD_ISA
