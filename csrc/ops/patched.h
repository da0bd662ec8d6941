// The sums of one block of a linear, and what a patch makes of them.
#pragma once

#include <algorithm>

#include "ops/blocking.h"
#include "ops/ops.h"

namespace playhead {

// `x` is at the block's first row. Outputs past the weight's last are zero.
inline void multiply_block(const KernelTable& kernels, const PackedMatrix& weight, const void* x,
                           Block block, Rows sums, Wanted wanted = {}) {
  const int panel = kernels.panel;
  const int held = std::clamp(round_up(weight.outputs, panel) - block.first_output, 0, sums.width);
  if (held > 0) {
    kernels.matmul(weight, {block.first_output / panel, held / panel, x, block.rows, sums.data,
                            sums.width, false, wanted});
  }
  for (int row = 0; held < sums.width && row < block.rows; row++) {
    std::fill(sums[row] + held, sums[row + 1], 0.f);
  }
}

// Applies every part of a patch but its bias.
inline void apply_patch(const KernelTable& kernels, const Patch& patch, Rows x, const float* shrunk,
                        Block block, Rows sums) {
  if (patch.weight) multiply_block(kernels, patch.weight->packed, x[block.first_row], block, sums);
  for (auto id = std::ranges::lower_bound(patch.row_ids, block.first_output);
       id != patch.row_ids.end() && *id < block.first_output + block.outputs; ++id) {
    const float* weights = patch.rows[int(id - patch.row_ids.begin())];
    for (int row = 0; row < block.rows; row++) {
      sums[row][*id - block.first_output] = kernels.dot(x[block.first_row + row], weights, x.width);
    }
  }
  if (patch.up) {
    kernels.matmul(patch.up->packed,
                   {block.first_output / kernels.panel, sums.width / kernels.panel, shrunk,
                    block.rows, sums.data, sums.width, true});
  }
  for (int row = 0; !patch.output_scale.empty() && row < block.rows; row++) {
    kernels.multiply(sums[row], &patch.output_scale[block.first_output], sums[row], block.outputs);
  }
}

}  // namespace playhead
