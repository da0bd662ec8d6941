// Sums of products of bytes, four to a lane. They are exact, so every instruction set agrees.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));

PLAYHEAD_INLINE Ints splat_word(const void* from) { return read<int32_t>(from) - Ints{}; }

// Left alone, GCC reorders integer sums until they no longer fit in the registers.
template <class V>
PLAYHEAD_INLINE void keep_in_order(V& sums) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(sums));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sums));
#endif
}

// A running sum of weights times signed inputs. Weights are unsigned numbers of `Width` bits, one
// to a byte, and each counts as itself less kCentre. The registers hold a tile of kRows rows.
// `add` takes four products to a lane, and is told which four of its block they are.
template <int Width>
struct Dot;

#if defined(PLAYHEAD_VNNI) || defined(PLAYHEAD_DOTPROD)

template <int Width>
struct Dot {
#if defined(PLAYHEAD_VNNI)
  static constexpr int kCentre = 0;
#else
  static constexpr int kCentre = Width == 8 ? 128 : 0;
#endif
  static constexpr int kRows = kTileRows;
  Ints sums;

  PLAYHEAD_INLINE void add(Bits weights, Ints inputs, int = 0) {
    // Assembly, because GCC copies the sum to a new register around each intrinsic.
#if defined(PLAYHEAD_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#elif defined(PLAYHEAD_AVX2)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#else
    sums = vdotq_s32(sums, int8x16_t(weights ^ 0x01010101u * kCentre), int8x16_t(inputs));
#endif
  }
  PLAYHEAD_INLINE Ints total() const { return sums; }
};

#else

// The sum of each two neighbouring products. It must fit in 16 bits.
template <bool Signed>
PLAYHEAD_INLINE Shorts pair_products(Bits weights, Ints inputs) {
#if defined(PLAYHEAD_AVX512)
  const __m512i w = __m512i(weights), x = __m512i(inputs);
  if constexpr (!Signed) return Shorts(_mm512_maddubs_epi16(w, x));
  const __m512i turned = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  return Shorts(_mm512_maddubs_epi16(_mm512_abs_epi8(w), turned));
#elif defined(PLAYHEAD_AVX2)
  const __m256i w = __m256i(weights), x = __m256i(inputs);
  if constexpr (!Signed) return Shorts(_mm256_maddubs_epi16(w, x));
  return Shorts(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
#else
  const auto even = [](auto bytes) { return Shorts(Bits(bytes) << 8) >> 8; };
  return even(weights) * even(inputs) + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8);
#endif
}

PLAYHEAD_INLINE Ints add_pairs(Shorts pairs) {
#if defined(PLAYHEAD_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#elif defined(PLAYHEAD_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#else
  return (Ints(Bits(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
#endif
}

// Sums stay in 16 bits for as long as they fit: 8 products of at most 31 * 127, or 4 of 63 * 127.
template <int Width>
struct Dot {
  static constexpr int kCentre = 0;
  static constexpr int kRows = kAccumulators == 24 ? kTileRows : 4;
  static constexpr int kRun = 1 << (7 - Width);
  Ints sums;
  Shorts recent;

  PLAYHEAD_INLINE void add(Bits weights, Ints inputs, int four) {
    const Shorts pairs = pair_products<false>(weights, inputs);
    recent = four % kRun ? recent + pairs : pairs;
    keep_in_order(recent);
    if (four % kRun == kRun - 1) sums += add_pairs(recent);
  }
  PLAYHEAD_INLINE Ints total() const { return sums; }
};

// A block's sums stay in 16 bits: 16 products of at most 15 * 127 each.
template <>
struct Dot<4> {
  static constexpr int kCentre = 0;
  static constexpr int kRows = kTileRows;
  Shorts sums;

  PLAYHEAD_INLINE void add(Bits weights, Ints inputs, int = 0) {
    sums += pair_products<false>(weights, inputs);
    keep_in_order(sums);
  }
  PLAYHEAD_INLINE Ints total() const { return add_pairs(sums); }
};

// Centred, so that two products of at most 128 * 127 fit in 16 bits.
template <>
struct Dot<8> {
  static constexpr int kCentre = 128;
  static constexpr int kRows = kAccumulators == 24 ? kTileRows : 4;
  Ints sums;

  PLAYHEAD_INLINE void add(Bits weights, Ints inputs, int = 0) {
    sums += add_pairs(pair_products<true>(weights ^ 0x80808080, inputs));
    keep_in_order(sums);
  }
  PLAYHEAD_INLINE Ints total() const { return sums; }
};

#endif

}  // namespace playhead::PLAYHEAD_ISA
