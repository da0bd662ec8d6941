// Compiled once per instruction set, with PLAYHEAD_ISA naming it.
#include "kernels/attention.h"
#include "kernels/ceilings.h"
#include "kernels/elementwise.h"
#include "kernels/integer.h"
#include "kernels/low_rank.h"
#include "kernels/matmul.h"
#include "kernels/recurrent.h"
#include "kernels/repacking.h"
#include "kernels/rounding.h"
#include "kernels/rowwise.h"
#include "kernels/sample.h"
#include "kernels/sparse.h"
#include "kernels/streams.h"
#include "kernels/widened.h"

#define PLAYHEAD_QUOTE(name) #name
#define PLAYHEAD_NAME(name) PLAYHEAD_QUOTE(name)

namespace playhead::PLAYHEAD_ISA {

namespace {

void unpack_row(const PackedMatrix& matrix, int row, float* out) {
  matrix.group ? unpack_quantised_row(matrix, row, out) : unpack_float_row(matrix, row, out);
}

void round_inputs(const PackedMatrix& matrix, const float* x, void* out) {
  round_to_blocks(matrix, x, static_cast<InputBlock*>(out));
}

void matmul(const PackedMatrix& matrix, const Product& product) {
  if (matrix.takes == Inputs::blocks) return multiply_integers(matrix, product);
  matrix.group ? multiply_widened(matrix, product) : multiply_floats(matrix, product);
}

}  // namespace

extern const KernelTable kTable;
constinit const KernelTable kTable{
    .name = PLAYHEAD_NAME(PLAYHEAD_ISA),
    .panel = kPanel,
    .strip = kStrip,
    .panel_bytes = panel_bytes,
    .pack_panel = pack_panel,
    .pack_quantised_panel = pack_quantised_panel,
    .unpack_row = unpack_row,
    .matmul = matmul,
    .round_inputs = round_inputs,
    .round_weights = round_weights,
    .widen = widen_floats,
    .shrink = shrink,
    .dot = dot,
    .add = add,
    .multiply = multiply,
    .silu_gate = gated<silu>,
    .gelu_gate = gated<gelu>,
    .elementwise = elementwise,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .stream_logits = stream_logits,
    .weighted_sum = weighted_sum,
    .store_key_value = store_key_value,
    .attend_block = attend_block,
    .merge_partial = merge_partial,
    .store_key = store_key,
    .pool_keys = pool_keys,
    .score_index = score_index,
    .attend_listed = attend_listed,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .mamba2 = mamba2,
    .sample = sample,
    .read_only = read_only,
    .multiply_only = multiply_only,
    .dot_only = dot_only,
};

}  // namespace playhead::PLAYHEAD_ISA
