// Choosing a register tile's shape at run time. A shape changes how many sums advance together,
// never the order in which any one of them adds up.
#pragma once

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

template <int N>
struct Size {
  static constexpr int value = N;
};

// The most vectors that a tile of `rows` rows can be wide.
constexpr int widest(int rows) {
  return rows * 8 <= kAccumulators ? 8 : rows * 4 <= kAccumulators ? 4 : 2;
}

// Calls body(Size<rows>) for rows from 1 to kTileRows.
template <int M = kTileRows, class Body>
PLAYHEAD_INLINE void with_rows(int rows, Body body) {
  if (rows == M) {
    body(Size<M>{});
  } else if constexpr (M > 1) {
    with_rows<M - 1>(rows, body);
  }
}

// Covers [begin, end) with calls of body(Size<width>, start), the widths halving from N.
template <int N, class Body>
PLAYHEAD_INLINE void in_strips(int begin, int end, Body body) {
  for (; begin + N <= end; begin += N) body(Size<N>{}, begin);
  if constexpr (N > 1) in_strips<N / 2>(begin, end, body);
}

// Covers [begin, end) with calls of body(Size<count>, first, apart), for `count` places that are
// `apart` from each other. Memory gives a core more from a few long streams than from short ones.
template <int N, class Body>
PLAYHEAD_INLINE void in_streams(int begin, int end, Body body) {
  const int apart = (end - begin) / N;
  for (int first = begin; first < begin + apart; first++) body(Size<N>{}, first, apart);
  if constexpr (N > 1) in_streams<N / 2>(begin + N * apart, end, body);
}

// Covers `rows` with calls of body(first, count). Tiles are even, as 6 + 5 + 5 beats 6 + 6 + 4.
template <int M = kTileRows, class Body>
PLAYHEAD_INLINE void in_row_tiles(int rows, Body body) {
  for (int first = 0, left = ceil_div(rows, M); left > 0; left--) {
    const int count = ceil_div(rows - first, left);
    body(first, count);
    first += count;
  }
}

// M rows by N vectors of running sums.
template <int M, int N>
struct Tile {
  Vec sums[M][N];

  PLAYHEAD_INLINE void clear() {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) sums[m][n] = Vec{};
    }
  }

  // Loads the sums. Each pair of columns is `apart` floats from the one before.
  PLAYHEAD_INLINE void resume(const float* from, size_t stride, size_t apart = 2 * kLanes) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++)
        sums[m][n] = load(from + m * stride + n / 2 * apart + n % 2 * kLanes);
    }
  }

  // Adds x[m * stride] * vector to column n of each row m.
  PLAYHEAD_INLINE void add(const float* x, size_t stride, int n, Vec vector) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) sums[m][n] = fma(splat(x[m * stride]), vector, sums[m][n]);
  }

  // Adds to columns n and n + 1, row by row, so that one broadcast is live at a time.
  PLAYHEAD_INLINE void add(const float* x, size_t stride, int n, Vec first, Vec second) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Vec factor = splat(x[m * stride]);
      sums[m][n] = fma(factor, first, sums[m][n]);
      sums[m][n + 1] = fma(factor, second, sums[m][n + 1]);
    }
  }

  // Adds to every column, reading column n's vector from source(n).
  template <class Source>
  PLAYHEAD_INLINE void add_all(const float* x, size_t stride, Source source) {
    // Whichever is fewer stays in registers: the broadcasts, or a pair of columns.
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n += M < N || N == 1 ? 1 : 2) {
      if constexpr (M < N || N == 1) {
        add(x, stride, n, load(source(n)));
      } else {
        add(x, stride, n, load(source(n)), load(source(n + 1)));
      }
    }
  }

  PLAYHEAD_INLINE void save(float* to, size_t stride, size_t apart = 2 * kLanes) const {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++)
        store(to + m * stride + n / 2 * apart + n % 2 * kLanes, sums[m][n]);
    }
  }
};

}  // namespace playhead::PLAYHEAD_ISA
