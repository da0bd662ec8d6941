// Multiplying int8 inputs by 4-bit and 8-bit weights. Each block of 32 inputs is summed exactly,
// then scaled and added as a float, in order.
#pragma once

#include "kernels/dot.h"
#include "kernels/quantised.h"

namespace playhead::PLAYHEAD_ISA {

constexpr int kFours = kBlockInputs / 4;

// Rows that multiply by the weights as they are packed. With more, unpacking them once is cheaper.
constexpr int kPackedRows = kAccumulators == 24 ? 6 : 4;

// Unpacked at a time: 20 KiB, which stays in the L1 cache while every row passes.
constexpr int kUnpackedBlocks = 256 / kLanes;

constexpr int integer_panels(int rows) { return rows * 6 <= kAccumulators ? 2 : 1; }

// Walks the blocks of some panels. Vector n is half n % 2 of panel n / 2.
template <int Width>
struct PackedBlocks {
  const PackedMatrix& matrix;
  const uint8_t* weights;
  size_t panel_stride = 0;
  const uint8_t* header = nullptr;
  int group_blocks = matrix.group / kBlockInputs, header_size = header_bytes(matrix);
  int left_in_group = 0;
  bool wide_scales = matrix.wide_scales;

  PLAYHEAD_INLINE void enter() {
    if (left_in_group-- > 0) return;
    header = weights;
    weights += header_size;
    left_in_group = group_blocks - 1;
  }
  PLAYHEAD_INLINE void leave() { weights += Width * 2 * sizeof(Vec); }

  PLAYHEAD_INLINE Bits words(int four, int n) const {
    const Bits stored =
        read<Bits>(weights + n / 2 * panel_stride + (four * Width / 8 * 2 + n % 2) * sizeof(Vec));
    return Width == 4 ? stored >> four % 2 * 4 & 0x0f0f0f0f : stored;
  }
  PLAYHEAD_INLINE Vec scales(int n) const {
    return load_scales(header + n / 2 * panel_stride, wide_scales, n % 2);
  }
  // Vector n's zero points, in the unit of InputBlock::offset.
  PLAYHEAD_INLINE Vec zeros(int n) const {
    const uint8_t* from = header + n / 2 * panel_stride + header_size - (2 - n % 2) * kPanel;
    const Ints zeros = __builtin_convertvector(read<LaneShorts>(from), Ints);
    return __builtin_convertvector(zeros - Dot<Width>::kCentre, Vec) * (1.f / kOffsetZero);
  }
};

struct UnpackedBlock {
  Bits words[kFours][2];
  Vec scales[2], zeros[2];
};

// Walks the blocks of one panel that has been unpacked.
struct UnpackedBlocks {
  const UnpackedBlock* block;

  PLAYHEAD_INLINE void enter() {}
  PLAYHEAD_INLINE void leave() { block++; }
  PLAYHEAD_INLINE Bits words(int four, int n) const { return block->words[four][n]; }
  PLAYHEAD_INLINE Vec scales(int n) const { return block->scales[n]; }
  PLAYHEAD_INLINE Vec zeros(int n) const { return block->zeros[n]; }
};

struct IntegerPass {
  const InputBlock* x;
  size_t x_stride;
  int blocks;
  float* sums;
  int sums_stride;
  int panels_apart = 1;
  bool resume;
  const uint8_t* prefetch;  // Moves on by `prefetch_step` for each block.
  size_t prefetch_step, prefetch_apart = 0;
};

// With 16 registers the float totals spill, which costs a load and a store for each block.
template <int Width, bool HasZeros, int M, int N, class Blocks>
__attribute__((noinline)) void multiply_integer_tile(Blocks from, const IntegerPass& pass) {
  constexpr float kMiddle = float((1 << (Width - 1)) - Dot<Width>::kCentre) / kOffsetZero;
  const size_t stride = pass.x_stride, step = pass.prefetch_step, apart = pass.prefetch_apart;
  const uint8_t* prefetch = pass.prefetch;
  Tile<M, N> tile;
  pass.resume ? tile.resume(pass.sums, pass.sums_stride) : tile.clear();

  for (const InputBlock *x = pass.x, *end = x + pass.blocks; x < end; x++, prefetch += step) {
    for (size_t line = 0; line < step; line += 64) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < N / 2; p++) __builtin_prefetch(prefetch + p * apart + line);
    }
    from.enter();
    Dot<Width> dots[M][N] = {};
    PLAYHEAD_UNROLL
    for (int four = 0; four < kFours; four++) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n += 2) {
        const Bits first = from.words(four, n), second = from.words(four, n + 1);
        PLAYHEAD_UNROLL
        for (int m = 0; m < M; m++) {
          const Ints inputs = splat_word(x[m * stride].values + 4 * four);
          dots[m][n].add(first, inputs);
          dots[m][n + 1].add(second, inputs);
        }
      }
    }
    // sum((w - zero) * x) = sum(w * x) - zero * sum(x)
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Vec scale = splat(x[m * stride].scale), offset = splat(x[m * stride].offset);
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) {
        const Vec sums = __builtin_convertvector(dots[m][n].total(), Vec);
        const Vec centred = HasZeros       ? fma(sums, scale, offset * from.zeros(n))
                            : kMiddle == 0 ? sums * scale
                                           : fma(sums, scale, offset * kMiddle);
        tile.sums[m][n] = fma(centred, from.scales(n), tile.sums[m][n]);
      }
    }
    from.leave();
  }
  tile.save(pass.sums, pass.sums_stride, pass.panels_apart * kPanel);
}

// Rows that fit one tile: memory sets the pace, so several panels stream at once.
template <int Width, bool HasZeros, int M>
void multiply_integers_few(const PackedMatrix& matrix, const Product& product) {
  const int blocks = matrix.depth / kBlockInputs;
  const size_t stride = panel_bytes(matrix), step = ceil_div(int(stride), blocks);
  in_streams<integer_panels(M)>(0, product.panels, [&]<int P>(Size<P>, int panel, int apart) {
    const uint8_t* weights = panel_start(matrix, product.first_panel + panel);
    const IntegerPass pass{.x = static_cast<const InputBlock*>(product.x),
                           .x_stride = size_t(blocks),
                           .blocks = blocks,
                           .sums = product.sums + panel * kPanel,
                           .sums_stride = product.sums_stride,
                           .panels_apart = apart,
                           .resume = false,
                           .prefetch = weights + kPrefetchBytes,
                           .prefetch_step = step,
                           .prefetch_apart = apart * stride};
    multiply_integer_tile<Width, HasZeros, M, 2 * P>(
        PackedBlocks<Width>{matrix, weights, apart * stride}, pass);
  });
}

template <int Width, bool HasZeros>
PLAYHEAD_INLINE void unpack_blocks(PackedBlocks<Width>& from, int blocks, UnpackedBlock* to) {
  for (const UnpackedBlock* end = to + blocks; to < end; to++) {
    from.enter();
    PLAYHEAD_UNROLL
    for (int n = 0; n < 2; n++) {
      PLAYHEAD_UNROLL
      for (int four = 0; four < kFours; four++) to->words[four][n] = from.words(four, n);
      to->scales[n] = from.scales(n);
      if (HasZeros) to->zeros[n] = from.zeros(n);
    }
    from.leave();
  }
}

// More rows: every tile reuses some unpacked blocks, and fetches its share of the next ones.
template <int Width, bool HasZeros>
void multiply_integers_many(const PackedMatrix& matrix, const Product& product) {
  constexpr int kRows = Dot<Width>::kRows;
  const size_t blocks = matrix.depth / kBlockInputs;
  const int run = ceil_div(int(blocks), ceil_div(int(blocks), kUnpackedBlocks));
  const size_t step =
      ceil_div(int(panel_bytes(matrix)), int(blocks) * ceil_div(product.rows, kRows));
  UnpackedBlock unpacked[kUnpackedBlocks];
  for (int panel = 0; panel < product.panels; panel++) {
    PackedBlocks<Width> packed{matrix, panel_start(matrix, product.first_panel + panel)};
    for (size_t first = 0; first < blocks; first += run) {
      const int count = min(run, int(blocks - first));
      unpack_blocks<Width, HasZeros>(packed, count, unpacked);
      const uint8_t* next = packed.weights;
      in_row_tiles<kRows>(product.rows, [&](int row, int rows) {
        const IntegerPass pass{
            .x = static_cast<const InputBlock*>(product.x) + row * blocks + first,
            .x_stride = blocks,
            .blocks = count,
            .sums = product.sums + row * product.sums_stride + panel * kPanel,
            .sums_stride = product.sums_stride,
            .resume = first > 0,
            .prefetch = next,
            .prefetch_step = step};
        with_rows<kRows>(rows, [&]<int M>(Size<M>) {
          multiply_integer_tile<Width, HasZeros, M, 2>(UnpackedBlocks{unpacked}, pass);
        });
        next += count * step;
      });
    }
  }
}

template <int Width, bool HasZeros>
void multiply_integers(const PackedMatrix& matrix, const Product& product) {
  if (product.rows > kPackedRows) return multiply_integers_many<Width, HasZeros>(matrix, product);
  with_rows<kPackedRows>(product.rows, [&]<int M>(Size<M>) {
    multiply_integers_few<Width, HasZeros, M>(matrix, product);
  });
}

template <int Width>
void multiply_integers(const PackedMatrix& matrix, const Product& product) {
  matrix.has_zeros ? multiply_integers<Width, true>(matrix, product)
                   : multiply_integers<Width, false>(matrix, product);
}

}  // namespace playhead::PLAYHEAD_ISA
