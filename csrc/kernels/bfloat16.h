// bfloat16 weights by inputs rounded to bfloat16, with float32 sums.
//
// The weights are packed without loss. Nearly all of an output's exponents are among the 16 up to
// its largest, so 4 bits hold one, and a weight takes 12. A unit is four inputs of a panel: three
// vectors, whose spare bits hold the fourth. About one unit in a hundred has a weight that is too
// small for that, and is stored as it is, in four vectors.
//
// The matrix starts with each panel's offset. A panel has its outputs' least exponents, a bit for
// each unit that says whether it is plain, and then the units. There is room for all to be plain.
#pragma once

#include "kernels/compact.h"
#include "kernels/shuffle.h"

namespace playhead::PLAYHEAD_ISA {

struct BFloat16Dots {
#if defined(PLAYHEAD_BF16)
  static constexpr bool kNative = true;
#else
  static constexpr bool kNative = false;
#endif

  static PLAYHEAD_INLINE void add(Bits& sums, Bits weights, Bits inputs) {
#if defined(PLAYHEAD_BF16) && defined(PLAYHEAD_AVX512)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#elif defined(PLAYHEAD_BF16)
    asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(weights), "w"(inputs));
#else
    const Vec odd = fma(Vec(weights & 0xffff0000), Vec(inputs & 0xffff0000), Vec(sums));
    sums = Bits(fma(Vec(weights << 16), Vec(inputs << 16), odd));
#endif
  }
};

struct BFloat16Code {
  using Dots = BFloat16Dots;
  static constexpr int kSteps = 2, kBytes = 3 * sizeof(Vec);
  static constexpr uint16_t kKept = 0x87ff;  // The sign, 4 bits of exponent and the fraction.

  static PLAYHEAD_INLINE int units(const PackedMatrix& matrix) {
    return ceil_div(matrix.inputs, 4);
  }
  static PLAYHEAD_INLINE size_t header_size(const PackedMatrix& matrix) {
    return sizeof(Vec) * (1 + ceil_div(units(matrix), 8 * sizeof(Vec)));
  }
  static PLAYHEAD_INLINE size_t most_panel_size(const PackedMatrix& matrix) {
    return header_size(matrix) + units(matrix) * 4 * sizeof(Vec);
  }
  static PLAYHEAD_INLINE const uint8_t* start(const PackedMatrix& matrix, int panel) {
    const uint8_t* data = static_cast<const uint8_t*>(matrix.data);
    return data + read<uint64_t>(data + panel * sizeof(uint64_t));
  }

  const uint8_t *at, *plain;
  HalfBits least[2];  // The exponents, in their places.

  BFloat16Code() = default;
  PLAYHEAD_INLINE BFloat16Code(const PackedMatrix& matrix, int panel) {
    const uint8_t* header = start(matrix, panel);
    const Bits both = read<Bits>(header);
    least[0] = HalfBits(both << 16 | (both & 0xffff));
    least[1] = HalfBits(both >> 16 | (both & 0xffff0000));
    plain = header + sizeof(Vec);
    at = header + header_size(matrix);
  }

  template <class Take>
  PLAYHEAD_INLINE void next(unsigned unit, Take take) {
    HalfBits a = read<HalfBits>(at), b = read<HalfBits>(at + sizeof(Vec));
    HalfBits c = read<HalfBits>(at + 2 * sizeof(Vec)), d;
    at += kBytes;
    if (__builtin_expect(plain[unit / 8] >> unit % 8 & 1, 0)) {
      d = read<HalfBits>(at);
      at += sizeof(Vec);
    } else {
      const HalfBits top = HalfBits(HalfWords(c + c) >> 4) & 0x8700;
      d = ((a >> 11 & 0x0f) | (b >> 7 & 0xf0) | top) + least[1];
      a = (a & kKept) + least[0];
      b = (b & kKept) + least[1];
      c = (c & kKept) + least[0];
    }
    take(0, Bits(a), Bits(b));
    take(1, Bits(c), Bits(d));
  }

  // Writes one unit, and returns whether it had to be plain.
  static PLAYHEAD_INLINE bool encode(const HalfBits (&weights)[4], const HalfBits (&least)[2],
                                     uint8_t* to) {
    HalfBits coded[4], spare{};
    PLAYHEAD_UNROLL
    for (int i = 0; i < 4; i++) {
      const HalfBits size = (weights[i] & 0x7fff) - least[i % 2];
      spare |= size;
      coded[i] = size | (weights[i] & 0x8000);
    }
    if (fold(Bits(spare & 0xf800), [](auto a, auto b) { return a | b; })) {
      std::memcpy(to, weights, sizeof weights);
      return true;
    }
    coded[0] |= (coded[3] & 0x0f) << 11;
    coded[1] |= (coded[3] & 0xf0) << 7;
    coded[2] |= (coded[3] & 0x0700) << 3 | (coded[3] & 0x8000) >> 1;
    std::memcpy(to, coded, kBytes);
    return false;
  }
};

// A vector's worth of pairs of one row, from input `first`. Past the matrix's edges they are zero.
PLAYHEAD_INLINE Bits read_pairs(const void* row_major, const PackedMatrix& matrix, int row,
                                int first) {
  if (row >= matrix.outputs) return Bits{};
  const char* from =
      static_cast<const char*>(row_major) + (size_t(row) * matrix.inputs + first) * 2;
  if (first + 2 * kLanes <= matrix.inputs) return read<Bits>(from);
  Bits pairs{};
  std::memcpy(&pairs, from, (matrix.inputs - first) * 2);
  return pairs;
}

inline uint32_t least_exponent(const void* row_major, const PackedMatrix& matrix, int row) {
  HalfWords largest{};
  for (int first = 0; first < matrix.inputs; first += 2 * kLanes) {
    const HalfWords exponents = HalfWords(read_pairs(row_major, matrix, row, first)) & 0x7f80;
    largest = exponents > largest ? exponents : largest;
  }
  const int top = max(max_lane(Ints(largest) >> 16), max_lane(Ints(largest) & 0xffff));
  return max(top - (15 << 7), 0);
}

// Returns the end of what it has written.
inline uint8_t* pack_bfloat16_panel(const void* row_major, const PackedMatrix& matrix, int panel,
                                    uint8_t* header) {
  const int first_row = panel * kPanel, units = BFloat16Code::units(matrix);
  Bits exponents[2];
  for (int j = 0; j < kPanel; j++) {
    exponents[j / kLanes][j % kLanes] = least_exponent(row_major, matrix, first_row + j);
  }
  const HalfBits least[] = {HalfBits(exponents[0] * 0x10001), HalfBits(exponents[1] * 0x10001)};
  uint8_t *plain = header + sizeof(Vec), *to = header + BFloat16Code::header_size(matrix);
  std::memset(header, 0, to - header);
  store(reinterpret_cast<float*>(header), Vec(exponents[0] | exponents[1] << 16));

  for (int unit = 0; unit < units;) {
    Bits steps[2][kLanes];
    for (int n = 0; n < 2; n++) {
      for (int j = 0; j < kLanes; j++) {
        steps[n][j] = read_pairs(row_major, matrix, first_row + n * kLanes + j, 4 * unit);
      }
      transpose_square(steps[n]);
    }
    for (int s = 0; s < kLanes && unit < units; s += 2, unit++) {
      const bool is_plain =
          BFloat16Code::encode({HalfBits(steps[0][s]), HalfBits(steps[1][s]),
                                HalfBits(steps[0][s + 1]), HalfBits(steps[1][s + 1])},
                               least, to);
      plain[unit / 8] |= is_plain << unit % 8;
      to += BFloat16Code::kBytes + is_plain * sizeof(Vec);
    }
  }
  return to;
}

// With a cache line for its offset, so that whatever their number, the panels start on one.
inline size_t bfloat16_panel_bytes(const PackedMatrix& matrix) {
  return BFloat16Code::most_panel_size(matrix) + 64;
}

// The panels of one call follow each other with no gap, so that they are read as one stream.
inline void pack_bfloat16(const void* row_major, const PackedMatrix& matrix, int first, int end) {
  uint8_t* data = static_cast<uint8_t*>(matrix.data);
  uint8_t* to = data + size_t{64} * ceil_div(matrix.outputs, kPanel) +
                first * BFloat16Code::most_panel_size(matrix);
  for (int panel = first; panel < end; panel++) {
    const uint64_t offset = to - data;
    std::memcpy(data + panel * sizeof offset, &offset, sizeof offset);
    to = pack_bfloat16_panel(row_major, matrix, panel, to);
  }
}

inline void unpack_bfloat16_row(const PackedMatrix& matrix, int row, float* out) {
  BFloat16Code code(matrix, row / kPanel);
  for (int unit = 0; unit < BFloat16Code::units(matrix); unit++) {
    code.next(unit, [&](int step, Bits first, Bits second) {
      const uint32_t pair = (row % kPanel < kLanes ? first : second)[row % kLanes];
      const uint32_t widened[] = {pair << 16, pair & 0xffff0000};
      const int k = 4 * unit + 2 * step;
      for (int i = 0; i < 2 && k + i < matrix.inputs; i++) out[k + i] = read<float>(widened + i);
    });
  }
}

inline void round_to_bfloat16(const PackedMatrix& matrix, const float* x, BFloat16* out) {
  each_vector(matrix.inputs, [&](int i, auto io) { store(out + i, io.get(x + i)); });
}

// A row is padded to whole cache lines, with one more so that rows fall in different sets.
inline size_t bfloat16_row_words(const PackedMatrix& matrix) {
  return 16 * (ceil_div(matrix.inputs, 32) + 1);
}

inline void multiply_bfloat16(const PackedMatrix& matrix, const Product& product) {
  sum_products<BFloat16Code>(matrix, product, 2 * BFloat16Code::units(matrix),
                             bfloat16_row_words(matrix));
}

}  // namespace playhead::PLAYHEAD_ISA
