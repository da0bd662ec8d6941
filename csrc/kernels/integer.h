// Multiplying int8 inputs by 4-bit and 8-bit weights. Each block of 32 inputs is summed exactly,
// then scaled and added as a float, in order.
#pragma once

#include "kernels/dot.h"
#include "kernels/quantised.h"

namespace playhead::PLAYHEAD_ISA {

// Each place in a tile has an integer sum and a float total. With 16 registers the totals spill,
// which costs a load and a store for each block.
constexpr int kIntegerRows = kAccumulators == 24 ? 6 : 4;

constexpr int integer_panels(int rows) {
  return rows * 16 <= kAccumulators ? 4 : rows * 8 <= kAccumulators ? 2 : 1;
}

struct IntegerPass {
  const uint8_t* weights;
  size_t panel_stride;
  const InputBlock* x;
  float* sums;
  int sums_stride;
  const uint8_t* prefetch;
  int prefetch_lines;  // For each block and panel.
};

template <int Width, bool HasZeros, int M, int P>
__attribute__((noinline)) void multiply_integer_tile(const PackedMatrix& matrix,
                                                     const IntegerPass& pass) {
  constexpr int N = 2 * P, kWords = Width, kVector = sizeof(Vec);
  const size_t blocks = matrix.depth / kBlockInputs, stride = pass.panel_stride;
  const int group_blocks = matrix.group / kBlockInputs;
  const int zeros_at = scale_bytes(matrix), weights_at = header_bytes(matrix);
  const bool wide = matrix.wide_scales;
  const uint8_t *weights = pass.weights, *header = nullptr, *prefetch = pass.prefetch;
  Tile<M, N> tile;
  tile.clear();

  int left = 0;
  for (const InputBlock *x = pass.x, *end = x + blocks; x < end; x++, left--) {
    if (left == 0) {
      header = weights;
      weights += weights_at;
      left = group_blocks;
    }
    for (int line = 0; line < pass.prefetch_lines; line++, prefetch += 64) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < P; p++) __builtin_prefetch(prefetch + p * stride);
    }
    // What the zero points take off: sum((w - zero) * x) = sum(w * x) - zero * sum(x).
    const auto offset = [&](int m, int n) __attribute__((always_inline)) {
      const Ints minus_sum = splat_word(&x[m * blocks].minus_sum);
      if constexpr (!HasZeros) return minus_sum * ((1 << (Width - 1)) - Dot<Width>::kCentre);
      const auto zeros = read<LaneShorts>(header + n / 2 * stride + zeros_at + n % 2 * kVector / 2);
      return times_small(__builtin_convertvector(zeros, Ints), minus_sum) -
             minus_sum * Dot<Width>::kCentre;
    };

    Dot<Width> dots[M][N];
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) dots[m][n].start(offset(m, n));
    }
    PLAYHEAD_UNROLL
    for (int four = 0; four < kBlockInputs / 4; four++) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < P; p++) {
        const uint8_t* words = weights + p * stride + four * kWords / 8 * 2 * kVector;
        Bits first = read<Bits>(words), second = read<Bits>(words + kVector);
        if constexpr (Width == 4) {
          first = first >> four % 2 * 4 & 0x0f0f0f0f;
          second = second >> four % 2 * 4 & 0x0f0f0f0f;
        }
        PLAYHEAD_UNROLL
        for (int m = 0; m < M; m++) {
          const Ints inputs = splat_word(x[m * blocks].values + 4 * four);
          dots[m][2 * p].add(first, inputs);
          dots[m][2 * p + 1].add(second, inputs);
        }
      }
    }
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) {
      const Vec scales = load_scales(header + n / 2 * stride, wide, n % 2);
      PLAYHEAD_UNROLL
      for (int m = 0; m < M; m++) {
        const Vec sums = __builtin_convertvector(dots[m][n].total(offset(m, n)), Vec);
        tile.sums[m][n] = fma(sums, scales * x[m * blocks].scale, tile.sums[m][n]);
      }
    }
    weights += kWords * 2 * kVector;
  }
  tile.save(pass.sums, pass.sums_stride);
}

template <int Width, int M, int P>
PLAYHEAD_INLINE void run_integer_tile(const PackedMatrix& matrix, const IntegerPass& pass) {
  matrix.has_zeros ? multiply_integer_tile<Width, true, M, P>(matrix, pass)
                   : multiply_integer_tile<Width, false, M, P>(matrix, pass);
}

template <int Width>
void multiply_integers(const PackedMatrix& matrix, const Product& product) {
  const InputBlock* x = static_cast<const InputBlock*>(product.x);
  const uint8_t* weights = panel_start(matrix, product.first_panel);
  const size_t stride = panel_bytes(matrix);
  const int blocks = matrix.depth / kBlockInputs;
  const int lines = ceil_div(int(stride / 64), blocks * ceil_div(product.rows, kIntegerRows));

  // As for floats: a lone tile streams several panels, and several tiles fetch the next panel.
  if (product.rows <= kIntegerRows) {
    return with_rows<kIntegerRows>(product.rows, [&]<int M>(Size<M>) {
      in_strips<integer_panels(M)>(0, product.panels, [&]<int P>(Size<P>, int panel) {
        const uint8_t* from = weights + panel * stride;
        run_integer_tile<Width, M, P>(matrix, {from, stride, x, product.sums + panel * kPanel,
                                               product.sums_stride, from + kPrefetchBytes, lines});
      });
    });
  }
  for (int panel = 0; panel < product.panels; panel++, weights += stride) {
    const uint8_t* next = weights + stride;
    in_row_tiles<kIntegerRows>(product.rows, [&](int row, int count) {
      float* sums = product.sums + row * product.sums_stride + panel * kPanel;
      const IntegerPass pass{weights,
                             stride,
                             x + size_t(row) * blocks,
                             sums,
                             product.sums_stride,
                             next,
                             next < weights + 2 * stride ? lines : 0};
      with_rows<kIntegerRows>(count,
                              [&]<int M>(Size<M>) { run_integer_tile<Width, M, 1>(matrix, pass); });
      next += size_t(blocks) * lines * 64;
    });
  }
}

}  // namespace playhead::PLAYHEAD_ISA
