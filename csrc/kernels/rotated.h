// Weights and inputs that are rotated (hadamard.h) and then rounded to integers, with one scale for
// each output and one for each row of inputs. A whole product is so one exact integer sum.
//
//   int8     8-bit weights and inputs.
//   int4     The same, but each block of 32 weights takes 16 evenly spaced values of those 256.
//   16 bits  12-bit weights and 16-bit inputs, whose sums just fit in 32 bits.
//
// A panel has its outputs' scales as float32, and then its units. rotated_packing.h writes them.
#pragma once

#include "kernels/compact.h"
#include "kernels/dot.h"
#include "kernels/hadamard.h"
#include "kernels/rounding.h"

namespace playhead::PLAYHEAD_ISA {

PLAYHEAD_INLINE int rotated_depth(const PackedMatrix& matrix) {
  return max(64, ceil_div(matrix.inputs, kBlockInputs) * kBlockInputs);
}

// Unsigned weights, of which 128 stands for zero, by signed inputs.
struct ByteDots {
#if defined(PLAYHEAD_VNNI) || defined(PLAYHEAD_DOTPROD)
  static constexpr bool kNative = true;
#else
  static constexpr bool kNative = false;
#endif
  using Number = int8_t;
  static constexpr uint32_t kExcess = 128 - Dot<8>::kCentre;  // In each weight, as it is summed.

  static PLAYHEAD_INLINE void add(Bits& sums, Bits weights, Bits inputs) {
    Dot<8> dot{Ints(sums)};
    dot.add(weights, Ints(inputs));
    sums = Bits(dot.total());
  }
  static PLAYHEAD_INLINE int weight(uint32_t word, int i) { return uint8_t(word >> 8 * i) - 128; }
};

struct ShortDots {
#if defined(PLAYHEAD_AVX2) || defined(PLAYHEAD_AVX512)
  static constexpr bool kNative = true;
#else
  static constexpr bool kNative = false;
#endif
  using Number = int16_t;
  static constexpr uint32_t kExcess = 0;

  static PLAYHEAD_INLINE void add(Bits& sums, Bits weights, Bits inputs) {
#if defined(PLAYHEAD_VNNI) && defined(PLAYHEAD_AVX512)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#elif defined(PLAYHEAD_VNNI)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#elif defined(PLAYHEAD_AVX512)
    sums += Bits(_mm512_madd_epi16(__m512i(weights), __m512i(inputs)));
    keep_in_order(sums);
#elif defined(PLAYHEAD_AVX2)
    sums += Bits(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
    keep_in_order(sums);
#else
    const auto high = [](Bits pairs) { return Bits(Ints(pairs) >> 16); };
    sums += high(weights) * high(inputs) + high(weights << 16) * high(inputs << 16);
#endif
  }
  static PLAYHEAD_INLINE int weight(uint32_t word, int i) { return int16_t(word >> 16 * i); }
};

// What the three codes share. A unit has `Steps` steps in `Vectors` vectors.
template <class ItsDots, int Steps, int Vectors>
struct RotatedCode {
  using Dots = ItsDots;
  static constexpr int kSteps = Steps, kBytes = Vectors * sizeof(Vec);
  static constexpr int kStepInputs = 4 / sizeof(typename Dots::Number);
  static constexpr int kInputs = kSteps * kStepInputs;

  static PLAYHEAD_INLINE size_t panel_size(const PackedMatrix& matrix) {
    return kPanel * sizeof(float) + size_t(rotated_depth(matrix) / kInputs) * kBytes;
  }
  static PLAYHEAD_INLINE uint8_t* start(const PackedMatrix& matrix, int panel) {
    return static_cast<uint8_t*>(matrix.data) + panel * panel_size(matrix);
  }

  const uint8_t* at;

  RotatedCode() = default;
  PLAYHEAD_INLINE RotatedCode(const PackedMatrix& matrix, int panel)
      : at(start(matrix, panel) + kPanel * sizeof(float)) {}

  PLAYHEAD_INLINE Bits vector(int i) const { return read<Bits>(at + i * sizeof(Vec)); }
};

struct Int8Code : RotatedCode<ByteDots, 2, 4> {
  using RotatedCode::RotatedCode;

  template <class Take>
  PLAYHEAD_INLINE void next(int, Take take) {
    take(0, vector(0), vector(1));
    take(1, vector(2), vector(3));
    at += kBytes;
  }
};

// A unit is a block. Its first vector has four bytes in each lane: the spacing and the least value
// of the lane's first output, then those of its second. The others have two steps each, as nibbles.
struct Int4Code : RotatedCode<ByteDots, 8, 9> {
  using RotatedCode::RotatedCode;

  template <int Byte>
  static PLAYHEAD_INLINE Bits repeated(Bits words) {
    typedef uint8_t Bytes __attribute__((vector_size(sizeof words)));
    return Bits(shuffle(Bytes(words), Bytes(words), [](int i) { return i / 4 * 4 + Byte; }));
  }

  PLAYHEAD_INLINE Bits nibbles(int step, int n) const {
    return vector(1 + step / 2 * 2 + n) >> step % 2 * 4 & 0x0f0f0f0f;
  }

  template <class Take>
  PLAYHEAD_INLINE void next(int, Take take) {
    const Bits header = vector(0), least[] = {repeated<1>(header), repeated<3>(header)};
    const HalfBits spacing[] = {HalfBits(repeated<0>(header)) >> 8,
                                HalfBits(repeated<2>(header)) >> 8};
    PLAYHEAD_UNROLL
    for (int step = 0; step < kSteps; step++) {
      Bits weights[2];
      PLAYHEAD_UNROLL
      for (int n = 0; n < 2; n++) {
        weights[n] = Bits(HalfBits(nibbles(step, n)) * spacing[n]) + least[n];  // No byte carries.
      }
      take(step, weights[0], weights[1]);
    }
    at += kBytes;
  }
};

// Three vectors have their own weights in their top 12 bits, and the fourth's in the rest.
struct Int12Code : RotatedCode<ShortDots, 2, 3> {
  using RotatedCode::RotatedCode;

  template <class Take>
  PLAYHEAD_INLINE void next(int, Take take) {
    const HalfBits a = HalfBits(vector(0)), b = HalfBits(vector(1)), c = HalfBits(vector(2));
    const auto top = [](HalfBits both) { return Bits(HalfWords(both) >> 4); };
    take(0, top(a), top(b));
    take(1, top(c), top(a << 12) | Bits(b << 12 >> 8) | Bits(c & 15));
    at += kBytes;
  }
};

template <class Body>
PLAYHEAD_INLINE auto with_rotated_code(const PackedMatrix& matrix, Body body) {
  if (matrix.dtype == Dtype::int4) return body(Int4Code{});
  if (matrix.dtype == Dtype::int8) return body(Int8Code{});
  return body(Int12Code{});
}

// A sum is at most the product of its two rows' lengths. So 12-bit weights keep their root mean
// square under this, which is about where their largest puts it, and inputs get the rest.
constexpr float kInt12Size = 512;

// These follow a row's rounded inputs. If those are bytes, each block's sum comes next, in 16 bits.
struct RowScale {
  float scale;
  uint32_t sum;
};

PLAYHEAD_INLINE int block_sums_at(int depth) { return depth / 4 + sizeof(RowScale) / 4; }

// Whole cache lines, and an odd number of them, so that rows do not share the cache's sets.
template <class Code>
PLAYHEAD_INLINE size_t rotated_row_words(const PackedMatrix& matrix) {
  const int depth = rotated_depth(matrix);
  const int words = Code::kStepInputs == 4 ? block_sums_at(depth) + depth / (2 * kBlockInputs) + 1
                                           : depth / 2 + sizeof(RowScale) / 4;
  return (ceil_div(words, 16) | 1) * 16;
}

// Either is NaN if the row has one.
inline float largest_size(const float* row, int depth) {
  Ints sizes{};
  for (int first = 0; first < depth; first += kBlockInputs) {
    Ints own{};
    PLAYHEAD_UNROLL
    for (int i = 0; i < kBlockInputs; i += kLanes) {
      const Ints size = Ints(load(row + first + i)) & 0x7fffffff;
      own = size > own ? size : own;
    }
    sizes = own > sizes ? own : sizes;
  }
  const int32_t bits = max_lane(sizes);
  return read<float>(&bits);
}

// Of a row that has been multiplied by `factor`. It adds up in the same order on every table.
inline float root_mean_square(const float* row, int depth, float factor) {
  Vec sums[kBlockVectors] = {};
  for (int first = 0; first < depth; first += kBlockInputs) {
    PLAYHEAD_UNROLL
    for (int i = 0; i < kBlockVectors; i++) {
      const Vec v = load(row + first + i * kLanes) * factor;
      sums[i] += v * v;
    }
  }
  PLAYHEAD_UNROLL
  for (int half = kBlockVectors / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) sums[i] += sums[i + half];
  }
  return __builtin_sqrtf(sum_lanes(sums[0]) / depth);
}

// The least scale that leaves a row's largest number within `top`, and its root mean square within
// `size` unless that is 0.
inline float fitting_scale(const float* row, int depth, float top, float size) {
  const float scale = largest_size(row, depth) / top;
  if (size == 0 || !(scale > 1e-35f)) return scale;
  const float excess = root_mean_square(row, depth, 1 / scale) / size;
  return excess > 1 ? scale * excess : scale;
}

// 0 for a scale that is NaN, or too small to have one.
PLAYHEAD_INLINE float inverse_scale(float scale) { return scale > 1e-35f ? 1 / scale : 0; }

PLAYHEAD_INLINE Ints nearest_integers(Vec v) {
  return Ints(Bits(v + kRounder) - Bits(splat(kRounder)));
}

template <class Code>
void round_rotated(const PackedMatrix& matrix, const float* x, uint32_t* out) {
  const int depth = rotated_depth(matrix);
  float* row = static_cast<float*>(__builtin_alloca_with_align(depth * sizeof(float), 512));
  const float* scales = matrix.input_scales;
  for (int i = matrix.inputs / kLanes * kLanes; i < depth; i += kLanes) store(row + i, Vec{});
  each_vector(matrix.inputs, [&](int i, auto io) {
    store(row + i, scales ? io.get(x + i) * io.get(scales + i) : io.get(x + i));
  });
  hadamard(row, depth);

  constexpr bool kBytes = Code::kStepInputs == 4;
  // Rounding adds at most a half to each number, and so to each root mean square.
  const float size = 0x1p31f / (kInt12Size + 1) / depth - 1;
  const float scale = fitting_scale(row, depth, kBytes ? 127 : 32767, kBytes ? 0 : size);
  const float inverse = inverse_scale(scale);
  uint32_t total = 0;
  for (int first = 0; first < depth; first += kBlockInputs) {
    Ints values[kBlockVectors];
    Bits sums{};
    PLAYHEAD_UNROLL
    for (int i = 0; i < kBlockVectors; i++) {
      values[i] = nearest_integers(load(row + first + i * kLanes) * inverse);
      sums += Bits(values[i]);
      if constexpr (!kBytes) {
        const LaneShorts shorts = __builtin_convertvector(values[i], LaneShorts);
        std::memcpy(out + (first + i * kLanes) / 2, &shorts, sizeof shorts);
      }
    }
    if constexpr (kBytes) {
      store_bytes(reinterpret_cast<int8_t*>(out) + first, values);
      const uint32_t sum = sum_lanes(sums);
      const uint16_t low = uint16_t(sum);
      std::memcpy(reinterpret_cast<char*>(out + block_sums_at(depth)) + 2 * (first / kBlockInputs),
                  &low, sizeof low);
      total += sum;
    }
  }
  const RowScale last{scale, total};
  std::memcpy(out + depth / Code::kStepInputs, &last, sizeof last);
}

// Turns a product's integer sums into floats. Each weight has been summed with `excess` too much.
template <class Code>
void scale_sums(const PackedMatrix& matrix, const Product& product, uint32_t excess) {
  const int steps = rotated_depth(matrix) / Code::kStepInputs;
  const size_t row_words = rotated_row_words<Code>(matrix);
  const uint32_t* x = static_cast<const uint32_t*>(product.x) + steps;
  for (int panel = 0; panel < product.panels; panel++) {
    const uint8_t* header = Code::start(matrix, product.first_panel + panel);
    const Vec scales[] = {read<Vec>(header), read<Vec>(header + sizeof(Vec))};
    float* sums = product.sums + panel * kPanel;
    const size_t stride = product.sums_stride;
    for (int row = 0, rows = product.rows; row < rows; row++, sums += stride) {
      const RowScale its = read<RowScale>(x + row * row_words);
      for (int n = 0; n < 2; n++) {
        const Ints exact = Ints(read<Bits>(sums + n * kLanes) - excess * its.sum);
        store(sums + n * kLanes, __builtin_convertvector(exact, Vec) * its.scale * scales[n]);
      }
    }
  }
}

template <class Code>
void unpack_rotated_row(const PackedMatrix& matrix, int output, float* out) {
  const int depth = rotated_depth(matrix), j = output % kPanel;
  float* row = static_cast<float*>(__builtin_alloca_with_align(depth * sizeof(float), 512));
  const float scale = read<float>(Code::start(matrix, output / kPanel) + j * sizeof(float));
  Code code(matrix, output / kPanel);
  for (int unit = 0; unit < depth / Code::kInputs; unit++) {
    code.next(unit, [&](int step, Bits first, Bits second) {
      const uint32_t word = (j < kLanes ? first : second)[j % kLanes];
      float* to = row + unit * Code::kInputs + step * Code::kStepInputs;
      for (int i = 0; i < Code::kStepInputs; i++) to[i] = Code::Dots::weight(word, i) * scale;
    });
  }
  undo_hadamard(row, depth);
  for (int k = 0; k < matrix.inputs; k++) {
    out[k] = matrix.input_scales ? row[k] * matrix.input_scales[k] : row[k];
  }
}

}  // namespace playhead::PLAYHEAD_ISA
