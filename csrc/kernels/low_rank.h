// The first half of a low-rank update. Ranks are too few to fill a panel, so here lanes run over
// inputs; each sum still adds up in one order, whatever the tile.
#pragma once

#include "kernels/tile.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kShrinkRanks = 4;
constexpr int kShrinkRows = kAccumulators / 6;

template <int M, int R>
__attribute__((noinline)) void shrink_tile(const Half* down, size_t inputs, float scale,
                                           const float* x, float* out, int rank) {
  Tile<M, R> tile;
  tile.clear();
  each_vector(int(inputs), [&](int k, auto io) __attribute__((always_inline)) {
    PLAYHEAD_UNROLL
    for (int r = 0; r < R; r++) {
      __builtin_prefetch(down + (r + R) * inputs + k);
      const Vec weights = io.get(down + r * inputs + k);
      PLAYHEAD_UNROLL
      for (int m = 0; m < M; m++) {
        tile.sums[m][r] = fma(io.get(x + m * inputs + k), weights, tile.sums[m][r]);
      }
    }
  });
  PLAYHEAD_UNROLL
  for (int m = 0; m < M; m++) {
    PLAYHEAD_UNROLL
    for (int r = 0; r < R; r++) out[m * rank + r] = scale * sum_lanes(tile.sums[m][r]);
  }
}

inline void shrink(const uint16_t* down, int rank, int inputs, float scale, const float* x,
                   int rows, float* out) {
  in_row_tiles<kShrinkRows>(rows, [&](int row, int count) {
    with_rows<kShrinkRows>(count, [&]<int M>(Size<M>) {
      in_strips<kShrinkRanks>(0, rank, [&]<int R>(Size<R>, int r) {
        shrink_tile<M, R>(reinterpret_cast<const Half*>(down) + size_t(r) * inputs, inputs, scale,
                          x + size_t(row) * inputs, out + row * rank + r, rank);
      });
    });
  });
}

}  // namespace playhead::PLAYHEAD_ISA
