// Sends a matrix to the kernels of the form in which it takes its inputs.
#pragma once

#include "kernels/bfloat16.h"
#include "kernels/nibbles.h"
#include "kernels/rotated_packing.h"

namespace playhead::PLAYHEAD_ISA {

PLAYHEAD_INLINE bool is_compact(const PackedMatrix& matrix) {
  return matrix.takes == Inputs::bfloat16 || matrix.takes == Inputs::rotated;
}

inline size_t compact_panel_bytes(const PackedMatrix& matrix) {
  if (matrix.takes == Inputs::bfloat16) return bfloat16_panel_bytes(matrix);
  return with_rotated_code(matrix, [&]<class Code>(Code) { return Code::panel_size(matrix); });
}

inline void pack_compact(const FloatSource& from, const PackedMatrix& matrix, int first, int end,
                         float* scratch) {
  if (matrix.takes == Inputs::bfloat16) return pack_bfloat16(from.data, matrix, first, end);
  with_rotated_code(matrix, [&]<class Code>(Code) {
    for (int panel = first; panel < end; panel++) {
      pack_rotated_panel<Code>(from, matrix, panel, scratch);
    }
  });
}

inline void unpack_compact_row(const PackedMatrix& matrix, int row, float* out) {
  if (matrix.takes == Inputs::bfloat16) return unpack_bfloat16_row(matrix, row, out);
  with_rotated_code(matrix, [&]<class Code>(Code) { unpack_rotated_row<Code>(matrix, row, out); });
}

inline size_t rounded_floats(const PackedMatrix& matrix) {
  switch (matrix.takes) {
    case Inputs::blocks:
      return matrix.depth / kBlockInputs * sizeof(InputBlock) / sizeof(float);
    case Inputs::bfloat16:
      return bfloat16_row_words(matrix);
    case Inputs::rotated:
      return with_rotated_code(matrix,
                               [&]<class Code>(Code) { return rotated_row_words<Code>(matrix); });
    default:
      return 0;
  }
}

inline void round_inputs(const PackedMatrix& matrix, const float* x, void* out) {
  if (matrix.takes == Inputs::blocks) {
    round_to_blocks(matrix, x, static_cast<InputBlock*>(out));
  } else if (matrix.takes == Inputs::bfloat16) {
    round_to_bfloat16(matrix, x, static_cast<BFloat16*>(out));
  } else {
    with_rotated_code(matrix, [&]<class Code>(Code) {
      round_rotated<Code>(matrix, x, static_cast<uint32_t*>(out));
    });
  }
}

inline void multiply_compact(const PackedMatrix& matrix, const Product& product) {
  if (matrix.takes == Inputs::bfloat16) return multiply_bfloat16(matrix, product);
  with_rotated_code(matrix, [&]<class Code>(Code) {
    const bool has_sums = matrix.dtype == Dtype::int4 && sum_nibbles(matrix, product);
    if (!has_sums) {
      const int steps = rotated_depth(matrix) / Code::kStepInputs;
      sum_products<Code>(matrix, product, steps, rotated_row_words<Code>(matrix));
    }
    scale_sums<Code>(matrix, product, has_sums ? 128 : Code::Dots::kExcess);
  });
}

}  // namespace playhead::PLAYHEAD_ISA
