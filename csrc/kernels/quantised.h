// Weights that come in groups with a scale each: the layout of a panel, and walking through one.
//
// A panel is a run of groups. Each starts with a header, which is made of rows that have an item
// for each output: the scales, then the zero points as 16-bit numbers or the minimums, if there are
// any. Two groups of 16 inputs share a header, with a row of scales for each. Scales that are bytes
// may have factors, whose rows come before the first group of each span.
//
// The weights follow the header. FP8 has them input by input, a byte for each output; codes.h has
// the other types' order.
#pragma once

#include "kernels/codes.h"
#include "kernels/matmul.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kHalfBlock = kBlockInputs / 2;

// An e4m3 number's bits, moved to their places in a float16, stand for exactly 1/256 of it.
PLAYHEAD_INLINE Vec widen_fp8_over_256(const uint8_t* from) {
  const LaneShorts halves =
      __builtin_convertvector(read<LaneBytes>(from), LaneShorts) << 7 & 0xbf80;
  return load(reinterpret_cast<const Half*>(&halves));
}

// The sizes of a panel's parts: in bytes, or in inputs.
struct PanelLayout {
  ScaleType scale_type;
  bool wide, in_halves;
  int bits;
  int group, span;  // Inputs under one header, and under one row of factors.
  int scale_row, factor_row, header, factors;

  PLAYHEAD_INLINE explicit PanelLayout(const PackedMatrix& matrix)
      : scale_type(matrix.scale_type),
        wide(matrix.wide_scales),
        in_halves(matrix.dtype != Dtype::fp8 && matrix.group == kHalfBlock),
        bits(stored_bits(matrix.dtype)),
        group(in_halves ? kBlockInputs : matrix.group),
        span(matrix.span),
        scale_row(kPanel * (scale_type != ScaleType::floats ? 1 : 2 << wide)),
        factor_row(span ? kPanel * (2 << wide) : 0),
        header(scale_row * (1 + in_halves + matrix.has_minimums) + 2 * kPanel * matrix.has_zeros),
        factors(factor_row * (1 + matrix.has_minimums)) {}

  PLAYHEAD_INLINE size_t weight_bytes(int inputs) const {
    return size_t(inputs) * kPanel * bits / 8;
  }
};

inline __attribute__((noinline)) size_t panel_bytes(const PackedMatrix& matrix) {
  if (!matrix.group) {
    return size_t(matrix.depth) * kPanel * (matrix.dtype == Dtype::float32 ? 4 : 2);
  }
  const PanelLayout layout(matrix);
  const size_t spans = layout.span ? ceil_div(matrix.depth, layout.span) : 0;
  return layout.weight_bytes(matrix.depth) + spans * layout.factors +
         size_t(ceil_div(matrix.depth, layout.group)) * layout.header;
}

PLAYHEAD_INLINE uint8_t* panel_start(const PackedMatrix& matrix, int panel) {
  return static_cast<uint8_t*>(matrix.data) + panel * panel_bytes(matrix);
}

// A place in some panels that are `stride` bytes apart. Vector n is half n % 2 of panel n / 2.
struct PanelCursor {
  PanelLayout layout;
  uint8_t* weights;
  size_t stride;
  uint8_t *header = weights, *factors = weights;
  int left_in_group = 0, left_in_span = layout.span ? 0 : 1 << 30;

  // Steps over the headers that come before the next `inputs` inputs, which are in one group.
  PLAYHEAD_INLINE void enter(int inputs) {
    if (left_in_group <= 0) {
      if (left_in_span <= 0) {
        factors = weights;
        weights += layout.factors;
        left_in_span = layout.span;
      }
      header = weights;
      weights += layout.header;
      left_in_group = layout.group;
      left_in_span -= layout.group;
    }
    left_in_group -= inputs;
  }

  // The scales of the group's first or second half.
  template <int N>
  PLAYHEAD_INLINE void scales(int half, Vec (&out)[N]) const {
    read_row(header + half * layout.scale_row, 0, out);
  }
  template <int N>
  PLAYHEAD_INLINE void minimums(Vec (&out)[N]) const {
    read_row(header + layout.scale_row, layout.factor_row, out);
  }
  PLAYHEAD_INLINE Ints zeros(int n) const {
    return __builtin_convertvector(read<LaneShorts>(item(header + layout.scale_row, n, 2)), Ints);
  }

 private:
  PLAYHEAD_INLINE const uint8_t* item(const uint8_t* row, int n, int size) const {
    return row + n / 2 * stride + n % 2 * kLanes * size;
  }

  template <int N, class Source>
  static PLAYHEAD_INLINE void fill(Vec (&out)[N], Source source) {
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) out[n] = source(n);
  }

  template <int N>
  PLAYHEAD_INLINE void read_floats(const uint8_t* row, Vec (&out)[N]) const {
    if (layout.wide) {
      fill(out, [&](int n) { return read<Vec>(item(row, n, 4)); });
    } else {
      fill(out, [&](int n) { return load(reinterpret_cast<const Half*>(item(row, n, 2))); });
    }
  }

  template <int N>
  PLAYHEAD_INLINE void read_row(const uint8_t* row, int factors_at, Vec (&out)[N]) const {
    const auto bytes = [&](int n) { return widen_bytes(item(row, n, 1)); };
    if (layout.scale_type == ScaleType::floats) return read_floats(row, out);
    if (layout.scale_type == ScaleType::int8) {
      fill(out, [&](int n) { return __builtin_convertvector(bytes(n), Vec); });
    } else if (layout.scale_type == ScaleType::e8m0) {
      fill(out, [&](int n) { return Vec(Bits(bytes(n)) << 23 & 0x7f800000); });
    } else {
      fill(out, [&](int n) { return widen_fp8_over_256(item(row, n, 1)) * 256.f; });
    }
    if (!layout.span) return;
    Vec second_level[N];
    read_floats(factors + factors_at, second_level);
    fill(out, [&](int n) { return out[n] * second_level[n]; });
  }
};

inline __attribute__((noinline)) PanelCursor start_of(const PackedMatrix& matrix, int panel,
                                                      int apart = 1) {
  return {PanelLayout(matrix), panel_start(matrix, panel), apart * panel_bytes(matrix)};
}

}  // namespace playhead::PLAYHEAD_ISA
