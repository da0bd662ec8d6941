// Quantised weights as floats: one row of them, or a product whose inputs are not rounded.
#pragma once

#include "kernels/quantised.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kWidenedInputs = 64;  // At a time, which the float tiles then read from the L1 cache.

// One input's FP8 weights for the outputs of a panel, times scales that are 256 times theirs.
PLAYHEAD_INLINE Widened widen_fp8(const uint8_t* from, Vec low_scales, Vec high_scales) {
#if defined(PLAYHEAD_AVX512)  // GCC would take the two vectors one by one.
  const __m512i moved = _mm512_slli_epi16(_mm512_cvtepi8_epi16(read<__m256i>(from)), 7);
  const Bits halves = Bits(moved) & 0xbf80bf80;
  const Half* both = reinterpret_cast<const Half*>(&halves);
  return {load(both) * low_scales, load(both + kLanes) * high_scales};
#else
  return {widen_fp8_over_256(from) * low_scales, widen_fp8_over_256(from + kLanes) * high_scales};
#endif
}

// Widens the cursor's next block, whose header it has entered.
template <class Type>
void widen_block(const PackedMatrix& matrix, const PanelCursor& at, float (*out)[kPanel]) {
  Vec scales[2] = {}, minimums[2] = {};
  if (matrix.has_minimums) at.minimums(minimums);
  for (int four = 0; four < kFours; four++) {
    if (four % (kFours / 2) == 0) at.scales(at.layout.in_halves && four, scales);
    for (int n = 0; n < 2; n++) {
      const Bits numbers = Type::numbers(at.weights + n * sizeof(Vec), four);
      const Ints zeros =
          matrix.has_zeros ? at.zeros(n) : Ints{} + (matrix.has_minimums ? 0 : Type::kMiddle);
      PLAYHEAD_UNROLL
      for (int i = 0; i < 4; i++) {
        const Vec values = __builtin_convertvector(Ints(numbers >> 8 * i & 255) - zeros, Vec);
        store(out[4 * four + i] + n * kLanes, values * Type::kUnit * scales[n] + minimums[n]);
      }
    }
  }
}

// Widens the next few inputs of the cursor's panel, of the `left` that it has. Returns how many.
inline int widen_next(const PackedMatrix& matrix, PanelCursor& at, int left, float (*out)[kPanel]) {
  int count = min(left, kWidenedInputs);
  if (matrix.dtype != Dtype::fp8) {
    for (int k = 0; k < count; k += kBlockInputs) {
      at.enter(kBlockInputs);
      with_codes(matrix.dtype, [&]<class Type>(Type) { widen_block<Type>(matrix, at, out + k); });
      at.weights += at.layout.weight_bytes(kBlockInputs);
    }
    return count;
  }
  count = min(count, at.left_in_group > 0 ? at.left_in_group : at.layout.group);
  at.enter(count);
  Vec scales[2];
  at.scales(0, scales);
  const Vec low = scales[0] * 256.f, high = scales[1] * 256.f;
  const uint8_t* from = at.weights;
  for (int k = 0; k < count; k++, from += kPanel) {
    __builtin_prefetch(from + kWidenedInputs * kPanel);
    const Widened pair = widen_fp8(from, low, high);
    store(out[k], pair.first);
    store(out[k] + kLanes, pair.second);
  }
  at.weights += count * kPanel;
  return count;
}

// The input at a packed place, or -1 if that is padding.
PLAYHEAD_INLINE int input_at(const PackedMatrix& matrix, int place) {
  const int input = matrix.order ? matrix.order[place] : place;
  return input < matrix.inputs ? input : -1;
}

inline void unpack_quantised_row(const PackedMatrix& matrix, int row, float* out) {
  alignas(64) float widened[kWidenedInputs][kPanel];
  PanelCursor at = start_of(matrix, row / kPanel);
  for (int first = 0, count; first < matrix.depth; first += count) {
    count = widen_next(matrix, at, matrix.depth - first, widened);
    for (int k = 0; k < count; k++) {
      const int input = input_at(matrix, first + k);
      if (input >= 0) out[input] = widened[k][row % kPanel];
    }
  }
  for (int k = 0; matrix.input_scales && k < matrix.inputs; k++) out[k] *= matrix.input_scales[k];
}

// Copies the inputs of some packed places from each row, times their scales.
inline void gather_inputs(const PackedMatrix& matrix, const float* x, int rows, int first,
                          int count, float (*out)[kWidenedInputs]) {
  for (int k = 0; k < count; k++) {
    const int input = input_at(matrix, first + k);
    const float scale = input >= 0 && matrix.input_scales ? matrix.input_scales[input] : 1;
    for (int row = 0; row < rows; row++) {
      out[row][k] = input < 0 ? 0 : x[size_t(row) * matrix.inputs + input] * scale;
    }
  }
}

template <int P>
void multiply_widened_panels(const PackedMatrix& matrix, const Product& product, int panel) {
  alignas(64) float widened[P][kWidenedInputs][kPanel], gathered[kTileRows][kWidenedInputs];
  PanelCursor at = start_of(matrix, product.first_panel + panel);
  for (int first = 0, count = 0; first < matrix.depth; first += count) {
    for (int p = 1; p < P; p++) {
      PanelCursor other = at;
      other.weights += p * at.stride;
      other.header += p * at.stride;
      other.factors += p * at.stride;
      widen_next(matrix, other, matrix.depth - first, widened[p]);
    }
    count = widen_next(matrix, at, matrix.depth - first, widened[0]);
    const bool gathers = matrix.order || matrix.input_scales || first + count > matrix.inputs;
    in_row_tiles(product.rows, [&](int row, int rows) {
      const float* x = static_cast<const float*>(product.x) + size_t(row) * matrix.inputs;
      if (gathers) gather_inputs(matrix, x, rows, first, count, gathered);
      const Pass<float> pass{.weights = widened[0][0],
                             .panel_stride = kWidenedInputs * kPanel,
                             .x = gathers ? gathered[0] : x + first,
                             .inputs = size_t(gathers ? kWidenedInputs : matrix.inputs),
                             .depth = count,
                             .sums = product.sums + row * product.sums_stride + panel * kPanel,
                             .sums_stride = product.sums_stride,
                             .resume = first > 0,
                             .prefetch = uintptr_t(widened),
                             .prefetch_step = 0};
      with_rows(rows, [&]<int M>(Size<M>) { multiply_tile<M, P>(pass); });
    });
  }
}

// So few rows that memory sets the pace: P panels stream at once, and are widened in registers.
template <int M, int P>
__attribute__((noinline)) void multiply_fp8_tile(const PackedMatrix& matrix, const Product& product,
                                                 int panel, int apart) {
  PanelCursor at = start_of(matrix, product.first_panel + panel, apart);
  const size_t inputs = matrix.inputs;
  const float *x = static_cast<const float*>(product.x), *last = x + inputs;
  Tile<M, 2 * P> tile;
  tile.clear();
  while (x < last) {
    const int count = min(matrix.group, int(last - x));
    at.enter(count);
    Vec scales[2 * P];
    at.scales(0, scales);
    PLAYHEAD_UNROLL
    for (Vec& scale : scales) scale *= 256.f;
    for (const float* end = x + count; x < end; x++, at.weights += kPanel) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < P; p++) {
        const uint8_t* from = at.weights + p * at.stride;
        __builtin_prefetch(from + kStreamAhead);
        const Widened pair = widen_fp8(from, scales[2 * p], scales[2 * p + 1]);
        tile.add(x, inputs, 2 * p, pair.first, pair.second);
      }
    }
  }
  tile.save(product.sums + panel * kPanel, product.sums_stride, apart * kPanel);
}

// Multiplies a quantised matrix of any type by rows of floats.
inline void multiply_widened(const PackedMatrix& matrix, const Product& product) {
  constexpr int kFewRows = kAccumulators / 6;
  if (matrix.dtype == Dtype::fp8 && !matrix.input_scales && product.rows <= kFewRows) {
    return with_rows<kFewRows>(product.rows, [&]<int M>(Size<M>) {
      in_streams<2>(0, product.panels, [&]<int P>(Size<P>, int panel, int apart) {
        multiply_fp8_tile<M, P>(matrix, product, panel, apart);
      });
    });
  }
  in_strips<widest(kTileRows) / 2>(0, product.panels, [&]<int P>(Size<P>, int panel) {
    multiply_widened_panels<P>(matrix, product, panel);
  });
}

}  // namespace playhead::PLAYHEAD_ISA
