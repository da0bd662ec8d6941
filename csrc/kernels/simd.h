// The vector type that every float kernel is written over, and all that differs by instruction set.
// Kernels use no standard templates: the linker would merge their copies across instruction sets.
#pragma once

#include <cstring>

#include "kernels/table.h"

#if defined(PLAYHEAD_AVX2) || defined(PLAYHEAD_AVX512)
#include <immintrin.h>
#elif defined(PLAYHEAD_NEON)
#include <arm_neon.h>
#endif

#define PLAYHEAD_INLINE inline __attribute__((always_inline))
// Tiles live in registers only if their loops are unrolled before the compiler places them.
#define PLAYHEAD_UNROLL _Pragma("GCC unroll 32")

namespace playhead::PLAYHEAD_ISA {

// A tile's accumulators leave room for its weights and one broadcast: 12 of 16 registers, or 24 of
// 32. Two FMA ports with a latency of four need at least 8 to stay busy.
#if defined(PLAYHEAD_AVX512)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(PLAYHEAD_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(PLAYHEAD_NEON)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t LaneShorts __attribute__((vector_size(kLanes * 2)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr float kInfinity = __builtin_inff();

PLAYHEAD_INLINE int min(int a, int b) { return a < b ? a : b; }
PLAYHEAD_INLINE int max(int a, int b) { return a > b ? a : b; }
PLAYHEAD_INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class To>
PLAYHEAD_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

PLAYHEAD_INLINE Vec splat(float x) { return x - Vec{}; }
PLAYHEAD_INLINE Vec load(const float* from) { return read<Vec>(from); }
PLAYHEAD_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
PLAYHEAD_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

PLAYHEAD_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(PLAYHEAD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(PLAYHEAD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PLAYHEAD_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

PLAYHEAD_INLINE Vec load(const Half* from) {
#if defined(PLAYHEAD_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(PLAYHEAD_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(PLAYHEAD_NEON)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(read<LaneShorts>(from), Bits);
  const Ints size = Ints(half & 0x7fff);
  const Ints normal = (size << 13) + (112 << 23);
  const Ints special = (size << 13) | (255 << 23);
  const Ints tiny = Ints(__builtin_convertvector(size, Vec) * 0x1p-24f);
  return Vec(Bits(size < 0x400 ? tiny : size < 0x7c00 ? normal : special) | (half & 0x8000) << 16);
#endif
}

PLAYHEAD_INLINE Vec load(const BFloat16* from) {
  return Vec(__builtin_convertvector(read<LaneShorts>(from), Bits) << 16);
}

// Rounds to the nearest float16, ties to even.
PLAYHEAD_INLINE void narrow(float x, Half* to) {
#if defined(PLAYHEAD_AVX2) || defined(PLAYHEAD_AVX512)
  *to = Half(_mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(x), _MM_FROUND_TO_NEAREST_INT), 0));
#elif defined(PLAYHEAD_NEON)
  const __fp16 half = x;
  *to = read<Half>(&half);
#else
  const uint32_t bits = read<uint32_t>(&x), size = bits & 0x7fffffff;
  uint32_t half;
  if (size >= 143u << 23) {
    half = size > 255u << 23 ? 0x7e00 : 0x7c00;
  } else if (size < 113u << 23) {
    const float aligned = __builtin_fabsf(x) + 0.5f;  // Its last place is worth 2^-24.
    half = read<uint32_t>(&aligned) - (126u << 23);
  } else {
    half = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  }
  *to = Half(half | (bits >> 16 & 0x8000));
#endif
}
PLAYHEAD_INLINE void narrow(float x, float* to) { *to = x; }

PLAYHEAD_INLINE void store(Half* to, Vec v) {
#if defined(PLAYHEAD_AVX512)
  const auto halves = _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(PLAYHEAD_AVX2)
  const auto halves = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(PLAYHEAD_NEON)
  const auto halves = vcvt_f16_f32(v);
#else
  Half halves[kLanes];
  for (int i = 0; i < kLanes; i++) narrow(v[i], halves + i);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// Rounds to the nearest bfloat16, ties to even. A NaN is set apart, as the carry could spoil it.
PLAYHEAD_INLINE void store(BFloat16* to, Vec v) {
#if defined(PLAYHEAD_BF16) && defined(PLAYHEAD_AVX512)
  const auto halves = _mm512_cvtneps_pbh(v);
#else
  const Bits bits = Bits(v), rounded = bits + 0x7fff + (bits >> 16 & 1);
  const Bits kept = v == v ? rounded : bits | 0x400000;
  const LaneShorts halves = __builtin_convertvector(kept >> 16, LaneShorts);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

PLAYHEAD_INLINE Ints lane_numbers() {
  Ints lanes{};
  for (int i = 0; i < kLanes; i++) lanes[i] = i;
  return lanes;
}

// Combines a vector's lanes, half against half.
template <class V, class Combine>
PLAYHEAD_INLINE auto fold(V v, Combine combine) {
  if constexpr (sizeof v == 64) {
    return fold(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                        __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                combine);
  } else if constexpr (sizeof v == 32) {
    return fold(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3),
                        __builtin_shufflevector(v, v, 4, 5, 6, 7)),
                combine);
  } else {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  }
}

template <class V>
PLAYHEAD_INLINE auto sum_lanes(V v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

template <class V>
PLAYHEAD_INLINE auto max_lane(V v) {
  return fold(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Walks `count` floats. The tail runs the same arithmetic as the rest, on a zero-filled vector.
struct WholeVector {
  template <class T>
  PLAYHEAD_INLINE Vec get(const T* from) const {
    return load(from);
  }
  template <class T>
  PLAYHEAD_INLINE void put(T* to, Vec v) const {
    store(to, v);
  }
  // For numbers of 16 bits, which are in the first half of `v`.
  PLAYHEAD_INLINE void put_halves(void* to, Bits v) const { std::memcpy(to, &v, 2 * kLanes); }
};
struct PartVector {
  int count;
  template <class T>
  PLAYHEAD_INLINE Vec get(const T* from) const {
    T padded[kLanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
  }
  template <class T>
  PLAYHEAD_INLINE void put(T* to, Vec v) const {
    T padded[kLanes];
    store(padded, v);
    std::memcpy(to, padded, count * sizeof(T));
  }
  PLAYHEAD_INLINE void put_halves(void* to, Bits v) const { std::memcpy(to, &v, 2 * count); }
};
template <class Body>
PLAYHEAD_INLINE void each_vector(int count, Body body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, WholeVector{});
  if (i < count) body(i, PartVector{count - i});
}

}  // namespace playhead::PLAYHEAD_ISA
