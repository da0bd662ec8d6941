// Weights that come in groups with a scale each: their layout, packing and unpacking, and FP8.
//
// A panel is a run of groups. Each starts with its outputs' scales, and their zero points as
// 16-bit numbers if it has any. The weights follow:
//   fp8   input by input, a byte for each output;
//   int8  four inputs at a time, a 32-bit word for each output;
//   int4  eight inputs at a time, a word for each output: four in the low nibbles, four in the
//   high.
#pragma once

#include "kernels/matmul.h"

namespace playhead::PLAYHEAD_ISA {

PLAYHEAD_INLINE int bits_of(Dtype dtype) { return dtype == Dtype::int4 ? 4 : 8; }

PLAYHEAD_INLINE int scale_bytes(const PackedMatrix& matrix) {
  return kPanel * (matrix.wide_scales ? 4 : 2);
}

PLAYHEAD_INLINE int header_bytes(const PackedMatrix& matrix) {
  return scale_bytes(matrix) + (matrix.has_zeros ? 2 * kPanel : 0);
}

inline size_t panel_bytes(const PackedMatrix& matrix) {
  const size_t weights = size_t(matrix.depth) * kPanel;
  if (!matrix.group) return weights * (matrix.dtype == Dtype::float32 ? 4 : 2);
  return weights * bits_of(matrix.dtype) / 8 +
         size_t(ceil_div(matrix.depth, matrix.group)) * header_bytes(matrix);
}

PLAYHEAD_INLINE uint8_t* panel_start(const PackedMatrix& matrix, int panel) {
  return static_cast<uint8_t*>(matrix.data) + panel * panel_bytes(matrix);
}

// The scales of a panel's first or second vector of outputs.
PLAYHEAD_INLINE Vec load_scales(const uint8_t* header, bool wide, int vector) {
  return wide ? load(reinterpret_cast<const float*>(header) + vector * kLanes)
              : load(reinterpret_cast<const Half*>(header) + vector * kLanes);
}

// Calls body(header, weights, first, count) for each group of a panel.
template <class Body>
PLAYHEAD_INLINE void each_group(const PackedMatrix& matrix, int panel, Body body) {
  uint8_t* header = panel_start(matrix, panel);
  for (int first = 0; first < matrix.depth; first += matrix.group) {
    const int count = min(matrix.group, matrix.depth - first);
    body(header, header + header_bytes(matrix), first, count);
    header += header_bytes(matrix) + size_t(count) * kPanel * bits_of(matrix.dtype) / 8;
  }
}

// An e4m3 number's bits, moved to their places in a float16, stand for exactly 1/256 of it.
PLAYHEAD_INLINE Vec widen_fp8(const uint8_t* from) {
  const LaneShorts halves =
      __builtin_convertvector(read<LaneBytes>(from), LaneShorts) << 7 & 0xbf80;
  return load(reinterpret_cast<const Half*>(&halves)) * 256.f;
}

template <int Width>
void pack_words(const QuantisedSource& from, int64_t output_bit, int first, int count,
                uint8_t* to) {
  constexpr int kPerWord = 32 / Width;
  for (int k = first; k < first + count; k += kPerWord, to += 4 * kPanel) {
    uint32_t word = 0;
    PLAYHEAD_UNROLL
    for (int i = 0; i < kPerWord; i++) {
      const uint64_t bit = output_bit + from.input_bits[k + i];
      word |= uint32_t(from.data[bit / 8] >> bit % 8 & ((1 << Width) - 1))
              << (i % 4 * 8 + i / 4 * 4);
    }
    std::memcpy(to, &word, sizeof word);
  }
}

inline void pack_quantised_panel(const QuantisedSource& from, const PackedMatrix& matrix,
                                 int panel) {
  const int outputs = min(kPanel, matrix.outputs - panel * kPanel);
  const size_t groups = ceil_div(matrix.depth, matrix.group);
  if (outputs < kPanel) std::memset(panel_start(matrix, panel), 0, panel_bytes(matrix));
  each_group(matrix, panel, [&](uint8_t* header, uint8_t* weights, int first, int count) {
    for (int j = 0; j < outputs; j++) {
      const int output = panel * kPanel + j;
      const size_t at = output * groups + first / matrix.group;
      matrix.wide_scales ? narrow(from.scales[at], reinterpret_cast<float*>(header) + j)
                         : narrow(from.scales[at], reinterpret_cast<Half*>(header) + j);
      if (matrix.has_zeros) {
        reinterpret_cast<uint16_t*>(header + scale_bytes(matrix))[j] = from.zeros[at];
      }
      const int64_t bit = from.output_bits[output];
      if (matrix.dtype == Dtype::int4) {
        pack_words<4>(from, bit, first, count, weights + 4 * j);
      } else if (matrix.dtype == Dtype::int8) {
        pack_words<8>(from, bit, first, count, weights + 4 * j);
      } else {
        for (int k = 0; k < count; k++) {
          weights[size_t(k) * kPanel + j] = from.data[(bit + from.input_bits[first + k]) / 8];
        }
      }
    }
  });
}

inline void unpack_quantised_row(const PackedMatrix& matrix, int row, float* out) {
  const int j = row % kPanel, vector = j / kLanes, lane = j % kLanes;
  const int width = bits_of(matrix.dtype), per_word = 32 / width;
  each_group(matrix, row / kPanel, [&](uint8_t* header, uint8_t* weights, int first, int count) {
    const float scale = load_scales(header, matrix.wide_scales, vector)[lane];
    if (matrix.dtype == Dtype::fp8) {
      for (int k = 0; k < count; k++) {
        out[first + k] = widen_fp8(weights + size_t(k) * kPanel + vector * kLanes)[lane] * scale;
      }
      return;
    }
    const int zero =
        matrix.has_zeros ? read<uint16_t>(header + scale_bytes(matrix) + 2 * j) : 1 << (width - 1);
    for (int k = first; k < first + count; k += per_word, weights += 4 * kPanel) {
      const uint32_t word = read<uint32_t>(weights + 4 * j);
      for (int i = 0; i < per_word; i++) {
        const int input = matrix.order ? matrix.order[k + i] : k + i;
        const int value = word >> (i % 4 * 8 + i / 4 * 4) & ((1 << width) - 1);
        if (input >= 0 && input < matrix.inputs) out[input] = (value - zero) * scale;
      }
    }
  });
  for (int k = 0; matrix.input_scales && k < matrix.inputs; k++) out[k] *= matrix.input_scales[k];
}

// Widens a few inputs of each panel at a time, which the float tiles then read from the L1 cache.
template <int P>
void multiply_fp8_panels(const PackedMatrix& matrix, const Product& product, int panel) {
  constexpr int kRun = 64;
  alignas(64) float widened[P][kRun][kPanel];
  const size_t stride = panel_bytes(matrix);
  const auto multiply_run = [&](const uint8_t* header, const uint8_t* weights, int first,
                                int count) {
    for (int p = 0; p < P; p++) {
      const Vec low = load_scales(header + p * stride, matrix.wide_scales, 0);
      const Vec high = load_scales(header + p * stride, matrix.wide_scales, 1);
      for (int k = 0; k < count; k++) {
        const uint8_t* from = weights + p * stride + k * kPanel;
        __builtin_prefetch(from + kRun * kPanel);
        store(widened[p][k], widen_fp8(from) * low);
        store(widened[p][k] + kLanes, widen_fp8(from + kLanes) * high);
      }
    }
    in_row_tiles(product.rows, [&](int row, int rows) {
      const Pass<float> pass{
          .weights = widened[0][0],
          .panel_stride = kRun * kPanel,
          .x = static_cast<const float*>(product.x) + size_t(row) * matrix.inputs + first,
          .inputs = size_t(matrix.inputs),
          .depth = count,
          .sums = product.sums + row * product.sums_stride + panel * kPanel,
          .sums_stride = product.sums_stride,
          .resume = first > 0,
          .prefetch = uintptr_t(widened),
          .prefetch_step = 0};
      with_rows(rows, [&]<int M>(Size<M>) { multiply_tile<M, P>(pass); });
    });
  };
  each_group(matrix, product.first_panel + panel,
             [&](uint8_t* header, uint8_t* weights, int first, int count) {
               for (int k = 0; k < count; k += kRun) {
                 multiply_run(header, weights + size_t(k) * kPanel, first + k,
                              min(kRun, count - k));
               }
             });
}

inline void multiply_fp8(const PackedMatrix& matrix, const Product& product) {
  in_strips<widest(kTileRows) / 2>(0, product.panels, [&]<int P>(Size<P>, int panel) {
    multiply_fp8_panels<P>(matrix, product, panel);
  });
}

}  // namespace playhead::PLAYHEAD_ISA
