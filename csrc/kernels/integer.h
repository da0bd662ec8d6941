// Multiplying int8 inputs by weights of 4 to 8 bits. The inputs that share both their own scale and
// their weights' are summed exactly; each such sum is then scaled and added as a float, in order.
#pragma once

#include "kernels/dot.h"
#include "kernels/quantised.h"

namespace playhead::PLAYHEAD_ISA {

// What a group has beside its scale.
enum class Extra { nothing, zero_point, minimum, second_scale };

// All that a tile must know of a matrix whose weights are unpacked.
template <int Width, Extra Has>
struct Terms {
  using Sum = Dot<Width>;
  static constexpr Extra kHas = Has;
  static constexpr int kParts = Has == Extra::second_scale ? 2 : 1;
  // sum((w - zero) * x) = sum(w * x) - zero * sum(x). Where the zero is the middle of the range,
  // the last term is InputBlock::offset itself, or else the integer that the sum starts from.
  static constexpr int kZero = (1 << (Width - 1)) - Sum::kCentre;
  static constexpr bool kAddsOffset = Has == Extra::nothing && kZero == kOffsetZero;
  static constexpr int kStart =
      kAddsOffset || Has == Extra::zero_point || Has == Extra::minimum ? 0 : kZero;
  static constexpr bool kHasOffsets = Has == Extra::zero_point || Has == Extra::minimum;
};

// Rows that multiply by the weights as they are packed. With more, unpacking them once is cheaper.
#if defined(PLAYHEAD_BASELINE)
constexpr int kPackedRows = 0;  // Memory never sets its pace, and these tiles are slow to compile.
#else
constexpr int kPackedRows = 4;
#endif

// Unpacked at a time: 20 KiB, which stays in the L1 cache while every row passes.
constexpr int kUnpackedBlocks = 256 / kLanes;

constexpr int integer_panels(int rows) { return rows == 1 && kManyStreams ? 4 : rows <= 2 ? 2 : 1; }

// Walks the blocks of some panels.
template <class Type, Extra Has>
struct PackedBlocks {
  PanelCursor at;

  PLAYHEAD_INLINE void enter() { at.enter(kBlockInputs); }
  PLAYHEAD_INLINE void leave() { at.weights += Type::kBlockBytes; }

  PLAYHEAD_INLINE Bits words(int four, int n) const {
    return Type::numbers(at.weights + n / 2 * at.stride + n % 2 * sizeof(Vec), four);
  }
  template <int N>
  PLAYHEAD_INLINE void scales(int part, Vec (&out)[N]) const {
    at.scales(part, out);
    PLAYHEAD_UNROLL
    for (int n = 0; Type::kUnit != 1 && n < N; n++) out[n] *= Type::kUnit;
  }
  // The zero points or the minimums, as what multiplies InputBlock::offset.
  template <int N>
  PLAYHEAD_INLINE void offsets(Vec (&out)[N]) const {
    if constexpr (Has == Extra::minimum) at.minimums(out);
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) {
      if constexpr (Has == Extra::minimum) {
        out[n] *= -1.f / kOffsetZero;
      } else {
        const Ints zeros = at.zeros(n) - Dot<Type::kWidth>::kCentre;
        out[n] = __builtin_convertvector(zeros, Vec) * (1.f / kOffsetZero);
      }
    }
  }
};

struct UnpackedBlock {
  Bits words[kFours][2];
  Vec floats[2][2];  // The scales, then the offsets or the second half's scales.
};

// Walks the blocks of one panel that has been unpacked.
struct UnpackedBlocks {
  const UnpackedBlock* block;

  PLAYHEAD_INLINE void enter() {}
  PLAYHEAD_INLINE void leave() { block++; }
  PLAYHEAD_INLINE Bits words(int four, int n) const { return block->words[four][n]; }
  PLAYHEAD_INLINE void scales(int part, Vec (&out)[2]) const {
    out[0] = block->floats[part][0];
    out[1] = block->floats[part][1];
  }
  PLAYHEAD_INLINE void offsets(Vec (&out)[2]) const { scales(1, out); }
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

// Adds the products of a block, or of one of its halves, to a tile.
template <class How, int M, int N, class Blocks>
PLAYHEAD_INLINE void add_products(const Blocks& from, const InputBlock* x, size_t stride, int part,
                                  Tile<M, N>& tile) {
  constexpr int kCount = kFours / How::kParts;
  typename How::Sum dots[M][N] = {};
  if constexpr (How::kStart != 0) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const InputBlock& block = x[m * stride];
      Ints sum = splat_word(How::kParts == 2 && !part ? &block.minus_half_sum : &block.minus_sum);
      if (part) sum -= splat_word(&block.minus_half_sum);
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) dots[m][n].sums = sum * How::kStart;
    }
  }
  PLAYHEAD_UNROLL
  for (int four = part * kCount; four < (part + 1) * kCount; four++) {
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n += 2) {
      const Bits first = from.words(four, n), second = from.words(four, n + 1);
      PLAYHEAD_UNROLL
      for (int m = 0; m < M; m++) {
        const Ints inputs = splat_word(x[m * stride].values + 4 * four);
        dots[m][n].add(first, inputs, four);
        dots[m][n + 1].add(second, inputs, four);
      }
    }
  }
  Vec scales[N], offsets[N];
  from.scales(part, scales);
  if constexpr (How::kHasOffsets) from.offsets(offsets);
  PLAYHEAD_UNROLL
  for (int m = 0; m < M; m++) {
    const Vec scale = splat(x[m * stride].scale), offset = splat(x[m * stride].offset);
    PLAYHEAD_UNROLL
    for (int n = 0; n < N; n++) {
      Vec sums = __builtin_convertvector(dots[m][n].total(), Vec);
      if constexpr (How::kHas == Extra::zero_point) {
        sums = fma(sums, scale, offset * offsets[n]);
      } else {
        sums = How::kAddsOffset ? fma(sums, scale, offset) : sums * scale;
      }
      Vec& total = tile.sums[m][n];
      if constexpr (How::kHas == Extra::minimum) total = fma(offset, offsets[n], total);
      total = fma(sums, scales[n], total);
    }
  }
}

// With 16 registers the float totals spill, which costs a load and a store for each block.
template <class How, int M, int N, class Blocks>
__attribute__((noinline)) void multiply_integer_tile(const Blocks& start, const IntegerPass& pass) {
  const size_t stride = pass.x_stride, step = pass.prefetch_step, apart = pass.prefetch_apart;
  const uint8_t* prefetch = pass.prefetch;
  Blocks from = start;
  Tile<M, N> tile;
  pass.resume ? tile.resume(pass.sums, pass.sums_stride) : tile.clear();

  for (const InputBlock *x = pass.x, *end = x + pass.blocks; x < end; x++, prefetch += step) {
    for (size_t line = 0; line < step; line += 64) {
      PLAYHEAD_UNROLL
      for (int p = 0; p < N / 2; p++) __builtin_prefetch(prefetch + p * apart + line);
    }
    from.enter();
    add_products<How>(from, x, stride, 0, tile);
    if constexpr (How::kParts == 2) add_products<How>(from, x, stride, 1, tile);
    from.leave();
  }
  tile.save(pass.sums, pass.sums_stride, pass.panels_apart * kPanel);
}

// Rows that fit one tile: memory sets the pace, so several panels stream at once.
template <class Type, Extra Has, int M>
void multiply_integers_few(const PackedMatrix& matrix, const Product& product) {
  const int blocks = matrix.depth / kBlockInputs;
  const size_t step = ceil_div(int(panel_bytes(matrix)), blocks);
  in_streams<integer_panels(M)>(0, product.panels, [&]<int P>(Size<P>, int panel, int apart) {
    const PackedBlocks<Type, Has> packed{start_of(matrix, product.first_panel + panel, apart)};
    constexpr int kAhead = kManyStreams ? kStreamAhead / P : kStreamAhead;
    // A stream's later panels have their start fetched by the one before.
    for (int line = 0; panel == 0 && line < kAhead; line += 64) {
      for (int p = 0; p < P; p++)
        __builtin_prefetch(packed.at.weights + p * packed.at.stride + line);
    }
    const IntegerPass pass{.x = static_cast<const InputBlock*>(product.x),
                           .x_stride = size_t(blocks),
                           .blocks = blocks,
                           .sums = product.sums + panel * kPanel,
                           .sums_stride = product.sums_stride,
                           .panels_apart = apart,
                           .resume = false,
                           .prefetch = packed.at.weights + kAhead,
                           .prefetch_step = step,
                           .prefetch_apart = packed.at.stride};
    multiply_integer_tile<Terms<Type::kWidth, Has>, M, 2 * P>(packed, pass);
  });
}

template <class Type, Extra Has>
void unpack_blocks(PanelCursor& at, int blocks, UnpackedBlock* to) {
  PackedBlocks<Type, Has> from{at};
  for (const UnpackedBlock* end = to + blocks; to < end; to++) {
    from.enter();
    PLAYHEAD_UNROLL
    for (int n = 0; n < 2; n++) {
      Bits words[kFours];
      PLAYHEAD_UNROLL
      for (int four = 0; four < kFours; four++) words[four] = from.words(four, n);
      PLAYHEAD_UNROLL
      for (int four = 0; four < kFours; four++) to->words[four][n] = words[four];
    }
    from.scales(0, to->floats[0]);
    if constexpr (Has == Extra::second_scale) from.scales(1, to->floats[1]);
    if constexpr (Terms<Type::kWidth, Has>::kHasOffsets) from.offsets(to->floats[1]);
    from.leave();
  }
  at = from.at;
}

// More rows: every tile reuses some unpacked blocks, and fetches its share of the next ones.
template <class How>
__attribute__((noinline)) void multiply_integers_many(const PackedMatrix& matrix,
                                                      const Product& product,
                                                      void (*unpack)(PanelCursor&, int,
                                                                     UnpackedBlock*)) {
  constexpr int kRows = How::Sum::kRows;
  const size_t blocks = matrix.depth / kBlockInputs;
  const int run = ceil_div(int(blocks), ceil_div(int(blocks), kUnpackedBlocks));
  const size_t step =
      ceil_div(int(panel_bytes(matrix)), int(blocks) * ceil_div(product.rows, kRows));
  UnpackedBlock unpacked[kUnpackedBlocks];
  for (int panel = 0; panel < product.panels; panel++) {
    PanelCursor at = start_of(matrix, product.first_panel + panel);
    for (size_t first = 0; first < blocks; first += run) {
      const int count = min(run, int(blocks - first));
      unpack(at, count, unpacked);
      const uint8_t* next = at.weights;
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
          multiply_integer_tile<How, M, 2>(UnpackedBlocks{unpacked}, pass);
        });
        next += count * step;
      });
    }
  }
}

template <Dtype Stored, Extra Has = Extra::nothing>
void multiply_form(const PackedMatrix& matrix, const Product& product) {
  using Type = Codes<Stored>;
  if (product.rows > kPackedRows) {
    return multiply_integers_many<Terms<Type::kWidth, Has>>(matrix, product,
                                                            unpack_blocks<Type, Has>);
  }
  if constexpr (kPackedRows > 0) {
    with_rows<kPackedRows>(product.rows, [&]<int M>(Size<M>) {
      multiply_integers_few<Type, Has, M>(matrix, product);
    });
  }
}

// Each form is compiled for each tile, so only those that checkpoints have are here.
// `Matrix::bytes` refuses the rest.
inline void multiply_integers(const PackedMatrix& matrix, const Product& product) {
  using enum Dtype;
  switch (matrix.dtype) {
    case int4:
      if (matrix.has_zeros) return multiply_form<int4, Extra::zero_point>(matrix, product);
      if (matrix.has_minimums) return multiply_form<int4, Extra::minimum>(matrix, product);
      return multiply_form<int4>(matrix, product);
    case int5:
      if (matrix.has_minimums) return multiply_form<int5, Extra::minimum>(matrix, product);
      return multiply_form<int5>(matrix, product);
    case int6:
      return multiply_form<int6, Extra::second_scale>(matrix, product);
    case fp4:
      if (matrix.group != kHalfBlock) return multiply_form<fp4>(matrix, product);
      return multiply_form<fp4, Extra::second_scale>(matrix, product);
    case nl4:
      return multiply_form<nl4>(matrix, product);
    default:
      if (matrix.has_zeros) return multiply_form<int8, Extra::zero_point>(matrix, product);
      return multiply_form<int8>(matrix, product);
  }
}

}  // namespace playhead::PLAYHEAD_ISA
