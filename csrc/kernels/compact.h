// Multiplying by weights that are decoded on their way to a dot-product instruction.
//
// Such an instruction takes a 32-bit word of weights and one of inputs in each lane: two numbers of
// 16 bits, or four of 8. That is a step. A Code stores a panel as a stream of units, each of a few
// steps, and has:
//   Dots                  `add(sums, weights, inputs)`, and whether that is kNative to this table;
//   kSteps, kBytes        of a unit;
//   Code(matrix, panel)   a reader at the panel's start, whose place in memory is `at`;
//   next(unit, take)      which calls take(step, first vector, second vector) for the next unit.
// Every sum takes its steps in order, whichever path it goes by.
#pragma once

#include "kernels/matmul.h"

namespace playhead::PLAYHEAD_ISA {

typedef int16_t HalfWords __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfBits __attribute__((vector_size(kLanes * 4)));

// Steps that are decoded at a time: 15 to 24 KiB, which stay in the L1 cache while rows pass.
constexpr int kDecodedSteps = kLanes == 16 ? 96 : 240;

// Up to this many rows multiply the weights as they are decoded, with registers left to do that.
constexpr int kStreamingRows = kAccumulators == 24 ? 6 : 4;

// Each stream starts cold, so one row takes a single one if its vectors keep up with memory.
constexpr int streamed_panels(int rows) {
  if (rows == 1 && kManyStreams) return 4;
  return rows * 6 > kAccumulators || (rows == 1 && kLanes == 16) ? 1 : 2;
}

// Asks for the unit that one of P streams reads after a while.
template <int P, class Code>
PLAYHEAD_INLINE void prefetch_unit(const Code& code) {
  PLAYHEAD_UNROLL
  for (int line = 0; line < Code::kBytes; line += 64) {
    __builtin_prefetch(code.at + (kManyStreams ? 1 : 2) * kStreamAhead / P + line);
  }
}

// Rows of rounded inputs, and where their sums go. Those are the instruction's own, in 32 bits.
struct CompactPass {
  const uint32_t* x;
  size_t x_stride;
  float* sums;
  size_t sums_stride;
};

template <class Dots, int M, int N>
struct WordTile {
  Bits sums[M][N] = {};

  // Adds one step to columns n and n + 1.
  PLAYHEAD_INLINE void add(const uint32_t* x, size_t stride, int n, Bits first, Bits second) {
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Bits inputs = read<uint32_t>(x + m * stride) - Bits{};
      Dots::add(sums[m][n], first, inputs);
      Dots::add(sums[m][n + 1], second, inputs);
    }
  }

  // Calls body(sum, place) for each sum. A panel's sums are `apart` panels from the last one's.
  template <class Body>
  PLAYHEAD_INLINE void each(const CompactPass& pass, int apart, Body body) {
    float* row = pass.sums;
    const size_t stride = pass.sums_stride;
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++, row += stride) {
      PLAYHEAD_UNROLL
      for (int n = 0; n < N; n++) body(sums[m][n], row + n / 2 * apart * kPanel + n % 2 * kLanes);
    }
  }
  PLAYHEAD_INLINE void resume(const CompactPass& pass) {
    each(pass, 1, [](Bits& sum, float* at) { sum = read<Bits>(at); });
  }
  PLAYHEAD_INLINE void save(const CompactPass& pass, int apart = 1) {
    each(pass, apart, [](Bits& sum, float* at) { store(at, Vec(sum)); });
  }
};

// Rows that fit one tile: memory sets the pace, and `P` panels stream at once.
template <class Code, int M, int P>
__attribute__((noinline)) void stream_panels(const PackedMatrix& matrix, int panel, int apart,
                                             int units, const CompactPass& pass) {
  Code codes[P];
  PLAYHEAD_UNROLL
  for (int p = 0; p < P; p++) codes[p] = Code(matrix, panel + p * apart);
  WordTile<typename Code::Dots, M, 2 * P> tile;
  const uint32_t* x = pass.x;
  const size_t stride = pass.x_stride;
  for (int unit = 0; unit < units; unit++, x += Code::kSteps) {
    PLAYHEAD_UNROLL
    for (int p = 0; p < P; p++) {
      prefetch_unit<P>(codes[p]);
      codes[p].next(unit, [&](int step, Bits first, Bits second) __attribute__((always_inline)) {
        tile.add(x + step, stride, 2 * p, first, second);
      });
    }
  }
  tile.save(pass, apart);
}

// Memory that a tile asks for as it works: a place in each panel, and one in what the product
// wants. They move on at every step.
struct Lookahead {
  const uint8_t* at[2];
  size_t step;
  const uint8_t* wanted;
  size_t wanted_step;
};

// `weights` is [step][vector].
template <class Dots, int M, int P, bool Wants>
__attribute__((noinline)) void multiply_decoded(const Bits* weights, int steps, bool resume,
                                                const CompactPass& pass, const Lookahead& ahead) {
  WordTile<Dots, M, 2 * P> tile;
  if (resume) tile.resume(pass);
  const size_t stride = pass.x_stride, step = ahead.step, apart = ahead.at[P - 1] - ahead.at[0];
  const size_t wanted_step = ahead.wanted_step;
  const uint8_t *prefetch = ahead.at[0], *wanted = ahead.wanted;
  const uint32_t *x = pass.x, *end = x + steps;
  do {
    Bits vectors[2 * P];
    PLAYHEAD_UNROLL
    for (int n = 0; n < 2 * P; n++) vectors[n] = *weights++;
    PLAYHEAD_UNROLL
    for (int p = 0; p < P; p++) __builtin_prefetch(prefetch + p * apart, 0, 2);
    if constexpr (Wants) __builtin_prefetch(wanted, 0, 2);
    prefetch += step;
    wanted += wanted_step;
    PLAYHEAD_UNROLL
    for (int m = 0; m < M; m++) {
      const Bits inputs = read<uint32_t>(x + m * stride) - Bits{};
      PLAYHEAD_UNROLL
      for (int n = 0; n < 2 * P; n++) Dots::add(tile.sums[m][n], vectors[n], inputs);
    }
  } while (++x < end);
  tile.save(pass);
}

template <class Code>
__attribute__((noinline)) void decode_units(Code& from, int first_unit, int units, Bits* to,
                                            size_t stride) {
  Code code = from;
  for (int unit = first_unit; unit < first_unit + units; unit++, to += Code::kSteps * stride) {
    code.next(unit, [&](int step, Bits first, Bits second) __attribute__((always_inline)) {
      to[step * stride] = first;
      to[step * stride + 1] = second;
    });
  }
  from = code;
}

// Deals the wanted memory out to the tiles, in about even parts.
struct WantedParts {
  Wanted left;
  size_t part = 0, done = 0;

  WantedParts(Wanted wanted, int tiles) : left(wanted) {
    for (int i = 0; i < wanted.count; i++) part += wanted.ranges[i].size;
    part /= max(tiles - wanted.count, ceil_div(tiles, 2));  // A range's last part may be short.
  }

  // Gives a tile of `steps` the next part, of at most a cache line for each step.
  PLAYHEAD_INLINE void deal(int steps, Lookahead& to) {
    to.wanted_step = 0;
    if (left.count == 0) return;
    const auto [data, size] = *left.ranges;
    const size_t most = size - done < part ? size - done : part;
    to.wanted = data + done;
    to.wanted_step = most < size_t(steps) * 64 ? most / steps + 1 : 64;
    done += to.wanted_step * steps;
    if (done < size) return;
    left = {left.ranges + 1, left.count - 1};
    done = 0;
  }
};

// More rows: every tile reuses a run of decoded steps, and fetches its share of the next run.
template <class Code, int P>
void multiply_in_runs(const PackedMatrix& matrix, int panel, int units, int rows,
                      const CompactPass& all, WantedParts& wanted) {
  const int run = ceil_div(units, ceil_div(units, kDecodedSteps / Code::kSteps));
  const int last_panel = (matrix.outputs - 1) / kPanel;
  Bits decoded[kDecodedSteps * 2 * P];
  Code codes[P];
  for (int p = 0; p < P; p++) codes[p] = Code(matrix, panel + p);
  for (int first = 0; first < units; first += run) {
    const int count = min(run, units - first), steps = count * Code::kSteps;
    const int next = first + run < units ? min(run, units - first - run) : run + 1;
    Lookahead ahead{{},
                    size_t(ceil_div(next * Code::kBytes, steps * ceil_div(rows, kTileRows))),
                    reinterpret_cast<const uint8_t*>(decoded),
                    0};
    for (int p = 0; p < P; p++) {
      decode_units(codes[p], first, count, decoded + 2 * p, 2 * P);
      ahead.at[p] =
          first + run < units ? codes[p].at : Code::start(matrix, min(panel + P + p, last_panel));
    }
    in_row_tiles(rows, [&](int row, int tile_rows) {
      const CompactPass pass{all.x + row * all.x_stride + first * Code::kSteps, all.x_stride,
                             all.sums + row * all.sums_stride, all.sums_stride};
      wanted.deal(steps, ahead);
      with_rows(tile_rows, [&]<int M>(Size<M>) {
        // AVX2's loop is short enough that a needless prefetch costs it a twentieth.
        const auto multiply = ahead.wanted_step || kLanes != 8
                                  ? multiply_decoded<typename Code::Dots, M, P, true>
                                  : multiply_decoded<typename Code::Dots, M, P, kLanes != 8>;
        multiply(decoded, steps, first > 0, pass, ahead);
      });
      for (int p = 0; p < P; p++) ahead.at[p] += steps * ahead.step;
    });
  }
}

// `row_words` is the stride of the product's rows, whose first `steps` words are multiplied.
template <class Code>
void sum_products(const PackedMatrix& matrix, const Product& product, int steps, size_t row_words) {
  const int units = steps / Code::kSteps;
  const auto pass = [&](int row, int panel) {
    return CompactPass{static_cast<const uint32_t*>(product.x) + row * row_words, row_words,
                       product.sums + row * product.sums_stride + panel * kPanel,
                       size_t(product.sums_stride)};
  };
  if constexpr (!Code::Dots::kNative) {  // It serves only to check other tables, so it is small.
    for (int row = 0; row < product.rows; row++) {
      for (int panel = 0; panel < product.panels; panel++) {
        stream_panels<Code, 1, 1>(matrix, product.first_panel + panel, 1, units, pass(row, panel));
      }
    }
  } else if (product.rows <= kStreamingRows) {
    with_rows<kStreamingRows>(product.rows, [&]<int M>(Size<M>) {
      in_streams<streamed_panels(M)>(0, product.panels, [&]<int P>(Size<P>, int panel, int apart) {
        stream_panels<Code, M, P>(matrix, product.first_panel + panel, apart, units,
                                  pass(0, panel));
      });
    });
  } else {
    constexpr int kWidth = widest(kTileRows) / 2;
    WantedParts wanted(product.wanted, ceil_div(product.panels, kWidth) *
                                           ceil_div(steps, kDecodedSteps) *
                                           ceil_div(product.rows, kTileRows));
    in_strips<kWidth>(0, product.panels, [&]<int P>(Size<P>, int panel) {
      multiply_in_runs<Code, P>(matrix, product.first_panel + panel, units, product.rows,
                                pass(0, panel), wanted);
    });
  }
}

}  // namespace playhead::PLAYHEAD_ISA
