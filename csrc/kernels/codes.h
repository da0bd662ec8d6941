// The bits of a block of 32 quantised inputs, and how they become a byte for each weight.
//
// A block is a few rows of 32-bit words, with a word for each output of the panel. Byte i of a word
// belongs to input i of a "four", which is what one lane of a dot product takes.
//   8 bits  a row for each four;
//   4 bits  a row for each two fours, the first in the low nibbles;
//   5, 6    the low four bits in the same way, then the rest of them in one row or two.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kFours = kBlockInputs / 4;

constexpr int stored_bits(Dtype dtype) {
  if (dtype == Dtype::int8 || dtype == Dtype::fp8) return 8;
  return dtype == Dtype::int6 ? 6 : dtype == Dtype::int5 ? 5 : 4;
}

PLAYHEAD_INLINE Ints widen_bytes(const uint8_t* from) {
#if defined(PLAYHEAD_AVX512)  // GCC would go by way of 16 bits, in halves.
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(PLAYHEAD_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return __builtin_convertvector(read<LaneBytes>(from), Ints);
#endif
}

// Replaces each byte, which is under 16, with that entry of a table.
PLAYHEAD_INLINE Bits look_up(const uint8_t (&table)[16], Bits codes) {
#if defined(PLAYHEAD_AVX512)
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table));
  return Bits(_mm512_shuffle_epi8(entries, __m512i(codes)));
#elif defined(PLAYHEAD_AVX2)
  const __m256i entries = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Bits(_mm256_shuffle_epi8(entries, __m256i(codes)));
#elif defined(PLAYHEAD_NEON)
  return Bits(vqtbl1q_u8(read<uint8x16_t>(table), uint8x16_t(codes)));
#else
  uint8_t bytes[sizeof codes];
  std::memcpy(bytes, &codes, sizeof codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<Bits>(bytes);
#endif
}

// Twice each e2m1 number, plus 16.
constexpr uint8_t kFp4Levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
// The levels of GGUF's IQ4_NL, plus 128.
constexpr uint8_t kNl4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};

// A type's weights, each as an unsigned number of kWidth bits that stands for
// (number - kMiddle) * kUnit, unless its group has a zero point or a minimum.
template <Dtype Type>
struct Codes {
  static constexpr int kBits = stored_bits(Type);
  static constexpr int kWidth = Type == Dtype::nl4 ? 8 : Type == Dtype::fp4 ? 5 : kBits;
  static constexpr int kMiddle = 1 << (kWidth - 1);
  static constexpr float kUnit = Type == Dtype::fp4 ? 0.5f : 1;
  static constexpr size_t kRowBytes = 2 * sizeof(Vec), kBlockBytes = kBits * kRowBytes;

  // The numbers of a four, for the vector of outputs whose first row is at `block`.
  static PLAYHEAD_INLINE Bits numbers(const uint8_t* block, int four) {
    const auto row = [&](int index) { return read<Bits>(block + index * kRowBytes); };
    if constexpr (kBits == 8) return row(four);
    const Bits low = row(four / 2) >> four % 2 * 4 & 0x0f0f0f0f;
    if constexpr (Type == Dtype::fp4) return look_up(kFp4Levels, low);
    if constexpr (Type == Dtype::nl4) return look_up(kNl4Levels, low);
    if constexpr (kBits == 4) return low;
    const int at = four * (kBits - 4) % 8;
    const Bits rest = row(4 + four * (kBits - 4) / 8);
    const Bits moved = at < 4 ? rest << (4 - at) : rest >> (at - 4);
    return low | (moved & 0x01010101u * ((1 << kBits) - 16));
  }
};

// Calls body(Codes<dtype>) for a type that the integer kernels take.
template <class Body>
PLAYHEAD_INLINE void with_codes(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::int4:
      return body(Codes<Dtype::int4>{});
    case Dtype::int5:
      return body(Codes<Dtype::int5>{});
    case Dtype::int6:
      return body(Codes<Dtype::int6>{});
    case Dtype::fp4:
      return body(Codes<Dtype::fp4>{});
    case Dtype::nl4:
      return body(Codes<Dtype::nl4>{});
    default:
      return body(Codes<Dtype::int8>{});
  }
}

}  // namespace playhead::PLAYHEAD_ISA
