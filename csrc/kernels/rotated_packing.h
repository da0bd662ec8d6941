// Rounds float weights into the codes of rotated.h. Lanes run over outputs, and nothing is fused,
// so every table makes the same weights.
#pragma once

#include "kernels/rotated.h"

namespace playhead::PLAYHEAD_ISA {

// 32 consecutive weights of each of a panel's outputs, in units of the output's scale.
using PanelBlock = Vec[2][kBlockInputs];

PLAYHEAD_INLINE Vec nearest_within(Vec v, Vec low, Vec high) {
  const Vec above = max((v + kRounder) - kRounder, low);
  return above < high ? above : high;
}

PLAYHEAD_INLINE Bits as_bits(Vec whole) { return Bits(nearest_integers(whole)); }

PLAYHEAD_INLINE void write_vector(uint8_t*& to, Bits vector) {
  std::memcpy(to, &vector, sizeof vector);
  to += sizeof vector;
}

// Each `encode_block` writes a block's units, and leaves in it the values that they stand for.
inline void encode_block(Int8Code, PanelBlock& block, uint8_t*& to) {
  for (int k = 0; k < kBlockInputs; k += 4) {
    for (Vec* weights : block) {
      Bits words{};
      for (int i = 0; i < 4; i++) {
        weights[k + i] = nearest_within(weights[k + i], splat(-128), splat(127));
        words |= (as_bits(weights[k + i]) + 128) << 8 * i;
      }
      write_vector(to, words);
    }
  }
}

inline void encode_block(Int12Code, PanelBlock& block, uint8_t*& to) {
  for (int k = 0; k < kBlockInputs; k += 4) {
    HalfBits pairs[4];
    for (int i = 0; i < 4; i++) {
      Vec* two = &block[i % 2][k + i / 2 * 2];
      for (int j = 0; j < 2; j++) two[j] = nearest_within(two[j], splat(-2047), splat(2047));
      pairs[i] = HalfBits((as_bits(two[0]) & 0xffff) | as_bits(two[1]) << 16);
    }
    for (int i = 0; i < 3; i++)
      write_vector(to, Bits(pairs[i] << 4 | (pairs[3] >> (8 - 4 * i) & 15)));
  }
}

// Sixteen evenly spaced whole numbers from -128 to 127.
struct Levels {
  Vec spacing, least;

  // The nearest that can be, about a middle.
  static PLAYHEAD_INLINE Levels about(Vec middle, Vec wanted_spacing) {
    const Vec spacing = nearest_within(wanted_spacing, splat(1), splat(17));
    return {spacing, nearest_within(middle - 7.5f * spacing, splat(-128), 127 - 15 * spacing)};
  }

  PLAYHEAD_INLINE Vec index(Vec weight, Vec inverse) const {
    return nearest_within((weight - least) * inverse, Vec{}, splat(15));
  }

  PLAYHEAD_INLINE Vec squared_error(const Vec* weights) const {
    const Vec inverse = 1 / spacing;
    Vec sums[2] = {};
    for (int k = 0; k < kBlockInputs; k += 2) {
      for (int i = 0; i < 2; i++) {
        const Vec error = weights[k + i] - least - index(weights[k + i], inverse) * spacing;
        sums[i] += error * error;
      }
    }
    return sums[0] + sums[1];
  }
};

// Tries the spacings near the one that spans the block, each at several shifts.
inline Levels best_levels(const Vec* weights) {
  constexpr int kSpacings = 3, kShifts = 7;
  Vec low = weights[0], high = low;
  for (int k = 1; k < kBlockInputs; k++) {
    low = weights[k] < low ? weights[k] : low;
    high = max(weights[k], high);
  }
  Levels best = Levels::about(Vec{}, Vec{});
  Vec least_error = splat(kInfinity);
  for (int s = 0; s < kSpacings; s++) {
    const Vec spacing = (high - low) * (1 / 15.3f) + float(s - kSpacings / 2);
    for (int shift = -kShifts / 2; shift <= kShifts / 2; shift++) {
      const Levels tried = Levels::about((high + low) * 0.5f + spacing * (shift * 0.14f), spacing);
      const Vec error = tried.squared_error(weights);
      const Ints better = error < least_error;
      best = {better ? tried.spacing : best.spacing, better ? tried.least : best.least};
      least_error = better ? error : least_error;
    }
  }
  return best;
}

inline void encode_block(Int4Code, PanelBlock& block, uint8_t*& to) {
  const Levels levels[] = {best_levels(block[0]), best_levels(block[1])};
  const auto bytes = [&](int n) {
    return as_bits(levels[n].spacing) | (as_bits(levels[n].least) + 128) << 8;
  };
  write_vector(to, bytes(0) | bytes(1) << 16);
  for (int k = 0; k < kBlockInputs; k += 8) {
    for (int n = 0; n < 2; n++) {
      const Vec inverse = 1 / levels[n].spacing;
      Bits words{};
      for (int i = 0; i < 8; i++) {
        const Vec index = levels[n].index(block[n][k + i], inverse);
        block[n][k + i] = levels[n].least + index * levels[n].spacing;
        words |= as_bits(index) << (i % 4 * 8 + i / 4 * 4);
      }
      write_vector(to, words);
    }
  }
}

// Leaves one output's weights in `row`, divided by their inputs' scales and rotated.
inline void rotate_weights(const FloatSource& from, const PackedMatrix& matrix, int output,
                           float* row) {
  const int depth = rotated_depth(matrix), inputs = output < matrix.outputs ? matrix.inputs : 0;
  const size_t row_bytes = size_t(matrix.inputs) * (from.dtype == Dtype::float32 ? 4 : 2);
  if (inputs) widen_floats(from.data + output * row_bytes, from.dtype, inputs, row);
  for (int k = 0; matrix.input_scales && k < inputs; k++) row[k] /= matrix.input_scales[k];
  for (int k = inputs; k < depth; k++) row[k] = 0;
  hadamard(row, depth);
}

// `scratch` holds a panel of rows, each kMaxLanes longer than the depth.
template <class Code>
void pack_rotated_panel(const FloatSource& from, const PackedMatrix& matrix, int panel,
                        float* scratch) {
  constexpr bool kBytes = Code::kStepInputs == 4;
  const int depth = rotated_depth(matrix), stride = depth + kMaxLanes;
  float scales[kPanel], inverses[kPanel];
  for (int j = 0; j < kPanel; j++) {
    float* row = scratch + j * stride;
    rotate_weights(from, matrix, panel * kPanel + j, row);
    scales[j] = fitting_scale(row, depth, kBytes ? 127 : 2047, kBytes ? 0 : kInt12Size);
    inverses[j] = inverse_scale(scales[j]);
  }

  uint8_t *header = Code::start(matrix, panel), *to = header + sizeof scales;
  Vec squares[2] = {}, products[2] = {};
  for (int first = 0; first < depth; first += kBlockInputs) {
    PanelBlock exact, rounded;
    for (int n = 0; n < 2; n++) {
      for (int k = 0; k < kBlockInputs; k += kLanes) {
        for (int lane = 0, j = n * kLanes; lane < kLanes; lane++, j++) {
          exact[n][k + lane] = load(scratch + j * stride + first + k) * inverses[j];
        }
        transpose_square(&exact[n][k]);
      }
    }
    std::memcpy(rounded, exact, sizeof exact);
    encode_block(Code{}, rounded, to);
    for (int k = 0; kBytes && k < kBlockInputs; k++) {
      for (int n = 0; n < 2; n++) {
        squares[n] += exact[n][k] * exact[n][k];
        products[n] += exact[n][k] * rounded[n][k];
      }
    }
  }
  // The least error shrinks every weight a little, and that would add up over the layers.
  for (int n = 0; n < 2; n++) {
    const Vec growth = products[n] > 0 ? squares[n] / products[n] : splat(1);
    write_vector(header, Bits(load(scales + n * kLanes) * growth));
  }
}

}  // namespace playhead::PLAYHEAD_ISA
