// Int4Code of rotated.h, multiplied without turning its nibbles into bytes first. A block's nibbles
// are summed as they are, and its spacing and least value are then applied to whole sums. Each
// sum is exact, with 128 too much in every weight.
//
// With no instruction that sums bytes into 32 bits, this is how any number of rows go: a block's
// sum stays in 16 bits, and the instruction that widens it also multiplies by the spacing.
#pragma once

#include "kernels/rotated.h"

namespace playhead::PLAYHEAD_ISA {

// Rows that multiply by the nibbles as they are packed. With more, unpacking them once is cheaper.
constexpr int kPackedNibbleRows = ByteDots::kNative ? 1 : 4;

// Measured on Zen 3, a lower tile and a longer run of blocks gain more from fewer spills than they
// lose in loads. A run is even.
constexpr int kNibbleRows = kAccumulators == 24 ? kTileRows : 4;
constexpr int kUnpackedNibbleBlocks = kLanes == 8 ? 80 : 256 / kLanes;

struct NibblePass : CompactPass {
  const uint32_t* block_sums;  // Of the first row's inputs, two blocks to a word.
  int blocks;

  PLAYHEAD_INLINE NibblePass from(int row, int panel, int block, int count) const {
    const size_t skipped = row * x_stride;
    return {{x + skipped + block * Int4Code::kSteps, x_stride,
             sums + row * sums_stride + panel * kPanel, sums_stride},
            block_sums + skipped + block / 2,
            count};
  }
};

// Walks the blocks of M rows of inputs.
template <int M>
struct RowBlocks {
  const uint32_t* rows[M];

  PLAYHEAD_INLINE explicit RowBlocks(const CompactPass& pass) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) rows[m] = pass.x + m * pass.x_stride;
  }

  // Adds step `i` of the block to each row's two sums.
  PLAYHEAD_INLINE void add(int i, Bits first, Bits second, Dot<4> (&dots)[M][2]) const {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Ints inputs = splat_word(rows[m] + i);
      dots[m][0].add(first, inputs);
      dots[m][1].add(second, inputs);
    }
  }

  PLAYHEAD_INLINE void leave() {
    PLAYHEAD_UNROLL
    for (const uint32_t*& row : rows) {
      row += Int4Code::kSteps;
      asm("" : "+r"(row));  // Or GCC keeps an offset for each row and step, on the stack.
    }
  }
};

// One of each lane's bytes, as a 16-bit number in the lane's first half, or in both halves.
template <int Byte, bool Twice>
PLAYHEAD_INLINE Bits widened_byte(Bits words) {
#if defined(PLAYHEAD_AVX2)
  const Bits place = Bits(lane_numbers()) % 4 * 4 + Byte;  // A top bit picks zero.
  const Bits picks = Twice ? place * 0x10001 | 0x80008000 : place | 0x80808000;
  return Bits(_mm256_shuffle_epi8(__m256i(words), __m256i(picks)));
#else
  if constexpr (Twice) return Bits(HalfBits(Int4Code::repeated<Byte>(words)) >> 8);
  return words >> 8 * Byte & 0xff;
#endif
}

// Of half n of a panel.
PLAYHEAD_INLINE Bits spacing_of(Bits header, int n) {
  return n ? widened_byte<2, true>(header) : widened_byte<0, true>(header);
}
PLAYHEAD_INLINE Bits least_of(Bits header, int n) {
  return n ? widened_byte<3, false>(header) : widened_byte<1, false>(header);
}

template <class Sum>
PLAYHEAD_INLINE void add_spaced(Bits& total, const Sum& block, Bits spacing) {
  if constexpr (ByteDots::kNative) {
    total += Bits(block.total()) * (spacing >> 16);
  } else {
    ShortDots::add(total, Bits(block.sums), spacing);
  }
}

// Memory sets the pace, so `P` panels stream at once.
template <int M, int P>
__attribute__((noinline)) void stream_nibbles(const PackedMatrix& matrix, int panel, int apart,
                                              const NibblePass& pass) {
  Int4Code codes[P];
  PLAYHEAD_UNROLL
  for (int p = 0; p < P; p++) codes[p] = Int4Code(matrix, panel + p * apart);
  WordTile<ShortDots, M, 2 * P> tile;
  const size_t stride = pass.x_stride;
  RowBlocks<M> x(pass);
  for (int block = 0; block < pass.blocks; block++, x.leave()) {
    PLAYHEAD_UNROLL
    for (int p = 0; p < P; p++) {
      prefetch_unit<P>(codes[p]);
      Dot<4> dots[M][2] = {};
      PLAYHEAD_UNROLL
      for (int step = 0; step < Int4Code::kSteps; step++) {
        x.add(step, codes[p].nibbles(step, 0), codes[p].nibbles(step, 1), dots);
      }
      const Bits header = codes[p].vector(0);
      PLAYHEAD_UNROLL
      for (int m = 0; m < M; m++) {
        const auto* block_sums = reinterpret_cast<const char*>(pass.block_sums + m * stride);
        const Bits sum = Bits(splat_word(block_sums + 2 * block));  // Only its first half counts.
        PLAYHEAD_UNROLL
        for (int n = 0; n < 2; n++) {
          add_spaced(tile.sums[m][2 * p + n], dots[m][n], spacing_of(header, n));
          ShortDots::add(tile.sums[m][2 * p + n], least_of(header, n), sum);
        }
      }
      codes[p].at += Int4Code::kBytes;
    }
  }
  tile.save(pass, apart);
}

struct UnpackedNibbles {
  struct Block {
    Bits words[Int4Code::kSteps][2], spacing[2];
  };
  Block blocks[kUnpackedNibbleBlocks];
  Bits least[kUnpackedNibbleBlocks];
};

// The first tile `Unpacks` as it multiplies, since stores alone would leave the multipliers idle.
template <int M, bool Unpacks>
__attribute__((noinline)) void multiply_nibbles(Int4Code code, UnpackedNibbles& unpacked,
                                                bool resume, const NibblePass& pass,
                                                const Lookahead& ahead) {
  WordTile<ShortDots, M, 2> tile;
  if (resume) tile.resume(pass);
  const size_t step = ahead.step, wanted_step = ahead.wanted_step * Int4Code::kSteps;
  const uint8_t *prefetch = ahead.at[0], *wanted = ahead.wanted;
  RowBlocks<M> x(pass);
  Bits* least = unpacked.least;
  for (auto *block = unpacked.blocks, *end = block + pass.blocks; block < end;
       block++, x.leave(), prefetch += step, wanted += wanted_step) {
    __builtin_prefetch(prefetch);
    for (size_t line = 64; line < step; line += 64) __builtin_prefetch(prefetch + line);
    for (size_t line = 0; line < wanted_step; line += 64) __builtin_prefetch(wanted + line, 0, 2);
    if constexpr (Unpacks) {
      const Bits header = code.vector(0);
      *least++ = Bits(HalfBits(header) >> 8);
      for (int n = 0; n < 2; n++) block->spacing[n] = spacing_of(header, n);
    }
    Dot<4> dots[M][2] = {};
    PLAYHEAD_UNROLL
    for (int i = 0; i < Int4Code::kSteps; i++) {
      Bits words[2];
      for (int n = 0; n < 2; n++) words[n] = Unpacks ? code.nibbles(i, n) : block->words[i][n];
      for (int n = 0; Unpacks && n < 2; n++) block->words[i][n] = words[n];
      x.add(i, words[0], words[1], dots);
    }
    PLAYHEAD_UNROLL
    for (int n = 0; n < 2; n++) {
      PLAYHEAD_UNROLL
      for (int m = 0; m < M; m++) add_spaced(tile.sums[m][n], dots[m][n], block->spacing[n]);
    }
    code.at += Int4Code::kBytes;
  }
  if (Unpacks && pass.blocks % 2) *least = Bits{};
  for (int pair = 0; 2 * pair < pass.blocks; pair++) {
    Bits* two = unpacked.least + 2 * pair;
    if constexpr (Unpacks) {  // Each half of the panel gets a word of two blocks, as the sums are.
      const Bits first = two[0], second = two[1];
      two[0] = (first & 0xffff) | second << 16;
      two[1] = first >> 16 | (second & 0xffff0000);
    }
    tile.add(pass.block_sums + pair, pass.x_stride, 0, two[0], two[1]);
  }
  tile.save(pass);
}

// Every tile reuses some unpacked blocks, and fetches its share of the next ones.
inline void sum_unpacked_nibbles(const PackedMatrix& matrix, const Product& product,
                                 const NibblePass& all) {
  const int runs = ceil_div(all.blocks, kUnpackedNibbleBlocks);
  const int run = 2 * ceil_div(all.blocks, 2 * runs), tiles = ceil_div(product.rows, kNibbleRows);
  WantedParts wanted(product.wanted, product.panels * runs * tiles);
  UnpackedNibbles unpacked;
  for (int panel = 0; panel < product.panels; panel++) {
    Int4Code code(matrix, product.first_panel + panel);
    for (int first = 0; first < all.blocks; first += run) {
      const int count = min(run, all.blocks - first);
      const uint8_t* next = code.at + count * Int4Code::kBytes;
      const size_t step = ceil_div((run + 1) * Int4Code::kBytes, count * tiles);
      Lookahead ahead{{next}, step, next, 0};
      in_row_tiles<kNibbleRows>(product.rows, [&](int row, int rows) {
        const NibblePass pass = all.from(row, panel, first, count);
        wanted.deal(count * Int4Code::kSteps, ahead);
        with_rows<kNibbleRows>(rows, [&]<int M>(Size<M>) {
          const auto multiply = row ? multiply_nibbles<M, false> : multiply_nibbles<M, true>;
          multiply(code, unpacked, first > 0, pass, ahead);
        });
        ahead.at[0] += count * step;
      });
      code.at = next;
    }
  }
}

// Returns whether it has made the sums, which it leaves to `sum_products` where that is faster.
template <bool kHasByteDots = ByteDots::kNative>
bool sum_nibbles(const PackedMatrix& matrix, const Product& product) {
  if constexpr (!kHasByteDots && !ShortDots::kNative) {
    return false;
  } else {
    const int depth = rotated_depth(matrix);
    const uint32_t* x = static_cast<const uint32_t*>(product.x);
    const NibblePass all{
        {x, rotated_row_words<Int4Code>(matrix), product.sums, size_t(product.sums_stride)},
        x + block_sums_at(depth),
        depth / kBlockInputs};
    if (product.rows > kPackedNibbleRows) {
      if constexpr (!kHasByteDots) sum_unpacked_nibbles(matrix, product, all);
      return !kHasByteDots;
    }
    with_rows<kPackedNibbleRows>(product.rows, [&]<int M>(Size<M>) {
      constexpr int kStreams = !kManyStreams || M > 2 ? 1 : 4 / M;
      in_streams<kStreams>(0, product.panels, [&]<int P>(Size<P>, int panel, int apart) {
        // A stream's later panels have their start fetched by the one before.
        for (int line = 0; panel == 0 && line < kStreamAhead / P; line += 64) {
          for (int p = 0; p < P; p++) {
            __builtin_prefetch(Int4Code::start(matrix, product.first_panel + p * apart) + line);
          }
        }
        stream_nibbles<M, P>(matrix, product.first_panel + panel, apart,
                             all.from(0, panel, 0, all.blocks));
      });
    });
    return true;
  }
}

}  // namespace playhead::PLAYHEAD_ISA
