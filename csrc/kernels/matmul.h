// Float weights: packing them into panels, and multiplying by them.
#pragma once

#include "kernels/tile.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kPanel = 2 * kLanes;

// Inputs per pass over a block of rows: 72 rows of them fill about half of a 512 KiB L2 cache.
constexpr int kDepth = 1024;

// How far ahead a tile that streams its weights asks for them: what memory sends in one latency.
constexpr int kStreamAhead = 3072;

// AVX2's panels are narrow. Measured on Zen 3, memory gives one row a fifth more from four of them
// at once than from two, as long as they share that distance.
constexpr bool kManyStreams = kLanes == 8;

// Where a panel keeps its output `j`. Two bfloat16 outputs a vector apart share a 32-bit word, so
// a shift and a mask widen both.
template <class T>
PLAYHEAD_INLINE int place_in_panel(const T*, int j) {
  return j;
}
PLAYHEAD_INLINE int place_in_panel(const BFloat16*, int j) { return j % kLanes * 2 + j / kLanes; }

struct Widened {
  Vec first, second;
};
template <class T>
PLAYHEAD_INLINE Widened widen(const T* weights) {
  return {load(weights), load(weights + kLanes)};
}
PLAYHEAD_INLINE Widened widen(const BFloat16* weights) {
  const Bits words = read<Bits>(weights);
  return {Vec(words << 16), Vec(words & 0xffff0000)};
}

template <class Body>
PLAYHEAD_INLINE void with_weights(const PackedMatrix& matrix, Body body) {
  switch (matrix.dtype) {
    case Dtype::bfloat16:
      return body(static_cast<BFloat16*>(matrix.data));
    case Dtype::float16:
      return body(static_cast<Half*>(matrix.data));
    default:
      return body(static_cast<float*>(matrix.data));
  }
}

inline void pack_panel(const void* row_major, const PackedMatrix& matrix, int panel) {
  with_weights(matrix, [&]<class T>(T* weights) {
    const size_t inputs = matrix.inputs, start = panel * inputs * kPanel;
    const int outputs = min(kPanel, matrix.outputs - panel * kPanel);
    // Bytes, because a tensor in a file need not be aligned.
    const char* from = static_cast<const char*>(row_major) + start * sizeof(T);
    T* to = weights + start;
    if (outputs < kPanel) std::memset(to, 0, inputs * kPanel * sizeof(T));
    constexpr size_t kRun = 64;  // Inputs at a time, so that the scattered writes stay in L1.
    for (size_t first = 0; first < inputs; first += kRun) {
      const size_t last = first + kRun < inputs ? first + kRun : inputs;
      for (int j = 0; j < outputs; j++) {
        T* column = to + place_in_panel(to, j);
        for (size_t k = first; k < last; k++) {
          column[k * kPanel] = read<T>(from + (j * inputs + k) * sizeof(T));
        }
      }
    }
  });
}

inline void unpack_float_row(const PackedMatrix& matrix, int row, float* out) {
  with_weights(matrix, [&]<class T>(const T* weights) {
    const T* panel = weights + size_t(row / kPanel) * matrix.inputs * kPanel;
    for (int k = 0; k < matrix.inputs; k++) {
      const Widened pair = widen(panel + size_t(k) * kPanel);
      const Vec half = row % kPanel < kLanes ? pair.first : pair.second;
      out[k] = half[row % kLanes];
    }
  });
}

// One tile's share of a product: `depth` inputs of some panels, against some rows.
template <class T>
struct Pass {
  const T* weights;
  size_t panel_stride;
  const float* x;
  size_t inputs;
  int depth;
  float* sums;
  int sums_stride;
  int sums_apart = kPanel;  // From one panel's sums to the next one's.
  bool resume;
  uintptr_t prefetch;  // Moves on by `prefetch_step` for every two inputs.
  size_t prefetch_step;
};

template <int M, int P, class T>
__attribute__((noinline)) void multiply_tile(const Pass<T>& pass) {
  const size_t inputs = pass.inputs, panel_stride = pass.panel_stride, step = pass.prefetch_step;
  const T* weights = pass.weights;
  const float *x = pass.x, *end = x + pass.depth;
  uintptr_t prefetch = pass.prefetch;
  Tile<M, 2 * P> tile;
  pass.resume ? tile.resume(pass.sums, pass.sums_stride, pass.sums_apart) : tile.clear();

  const auto add_input = [&]() __attribute__((always_inline)) {
    PLAYHEAD_UNROLL
    for (int p = 0; p < P; p++) {
      const Widened pair = widen(weights + p * panel_stride);
      tile.add(x, inputs, 2 * p, pair.first, pair.second);
    }
    x++;
    weights += kPanel;
  };
  for (; x + 1 < end; prefetch += step) {
    PLAYHEAD_UNROLL
    for (int p = 0; p < P; p++) {
      PLAYHEAD_UNROLL
      for (size_t line = 0; line < 2 * kPanel * sizeof(T); line += 64) {
        __builtin_prefetch(reinterpret_cast<void*>(prefetch + p * panel_stride * sizeof(T) + line));
      }
    }
    add_input();
    add_input();
  }
  if (x < end) add_input();
  tile.save(pass.sums, pass.sums_stride, pass.sums_apart);
}

// Rows that fit one tile: memory sets the pace, so several panels stream at once.
template <int M, class T>
void multiply_few(const T* weights, int inputs, const Product& product) {
  const size_t panel_stride = size_t(inputs) * kPanel;
  in_streams<widest(M) / 2>(0, product.panels, [&]<int P>(Size<P>, int panel, int apart) {
    const T* from = weights + panel * panel_stride;
    multiply_tile<M, P, T>({from, apart * panel_stride, static_cast<const float*>(product.x),
                            size_t(inputs), inputs, product.sums + panel * kPanel,
                            product.sums_stride, apart * kPanel, product.resume,
                            uintptr_t(from) + kStreamAhead / P, 2 * kPanel * sizeof(T)});
  });
}

// More rows: every tile reuses a panel from the cache, and fetches its share of the next one.
template <class T>
void multiply_many(const T* weights, int inputs, const Product& product) {
  const float* x = static_cast<const float*>(product.x);
  const size_t panel_stride = size_t(inputs) * kPanel;
  const size_t step = ceil_div(2 * kPanel * sizeof(T), ceil_div(product.rows, kTileRows));
  const int even_depth = ceil_div(inputs, ceil_div(inputs, kDepth));
  for (int k = 0; k < inputs; k += even_depth) {
    const int depth = min(even_depth, inputs - k);
    in_strips<widest(kTileRows) / 2>(0, product.panels, [&]<int P>(Size<P>, int panel) {
      const T* from = weights + panel * panel_stride + size_t(k) * kPanel;
      const bool wraps = panel + P == product.panels && k + depth < inputs;
      uintptr_t next = wraps ? uintptr_t(weights + size_t(k + depth) * kPanel)
                             : uintptr_t(from) + P * panel_stride * sizeof(T);
      in_row_tiles(product.rows, [&](int row, int count) {
        const Pass<T> pass{.weights = from,
                           .panel_stride = panel_stride,
                           .x = x + size_t(row) * inputs + k,
                           .inputs = size_t(inputs),
                           .depth = depth,
                           .sums = product.sums + row * product.sums_stride + panel * kPanel,
                           .sums_stride = product.sums_stride,
                           .resume = product.resume || k > 0,
                           .prefetch = next,
                           .prefetch_step = step};
        with_rows(count, [&]<int M>(Size<M>) { multiply_tile<M, P>(pass); });
        next += depth / 2 * step;
      });
    });
  }
}

inline void multiply_floats(const PackedMatrix& matrix, const Product& product) {
  with_weights(matrix, [&]<class T>(const T* all) {
    const T* weights = all + size_t(product.first_panel) * matrix.inputs * kPanel;
    if (product.rows > kTileRows) return multiply_many(weights, matrix.inputs, product);
    with_rows(product.rows,
              [&]<int M>(Size<M>) { multiply_few<M>(weights, matrix.inputs, product); });
  });
}

inline void widen_floats(const void* from, Dtype dtype, int count, float* out) {
  const auto copy = [&]<class T>(const T* values) {
    each_vector(count, [&](int i, auto io) { io.put(out + i, io.get(values + i)); });
  };
  if (dtype == Dtype::bfloat16) return copy(static_cast<const BFloat16*>(from));
  if (dtype == Dtype::float16) return copy(static_cast<const Half*>(from));
  std::memcpy(out, from, count * sizeof(float));
}

}  // namespace playhead::PLAYHEAD_ISA
