// Compiled once per instruction set, with PLAYHEAD_ISA naming it.
#include "kernels/attention.h"
#include "kernels/bfloat16_attention.h"
#include "kernels/ceilings.h"
#include "kernels/elementwise.h"
#include "kernels/forms.h"
#include "kernels/integer.h"
#include "kernels/integer_attention.h"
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

size_t any_panel_bytes(const PackedMatrix& matrix) {
  return is_compact(matrix) ? compact_panel_bytes(matrix) : panel_bytes(matrix);
}

void unpack_row(const PackedMatrix& matrix, int row, float* out) {
  if (is_compact(matrix)) return unpack_compact_row(matrix, row, out);
  matrix.group ? unpack_quantised_row(matrix, row, out) : unpack_float_row(matrix, row, out);
}

void matmul(const PackedMatrix& matrix, const Product& product) {
  if (is_compact(matrix)) return multiply_compact(matrix, product);
  if (matrix.takes == Inputs::blocks) return multiply_integers(matrix, product);
  matrix.group ? multiply_widened(matrix, product) : multiply_floats(matrix, product);
}

}  // namespace

extern const KernelTable kTable;
constinit const KernelTable kTable{
    .name = PLAYHEAD_NAME(PLAYHEAD_ISA),
    .panel = kPanel,
    .strip = kStrip,
    .dots_bfloat16 = BFloat16Dots::kNative,
    .dots_shorts = ShortDots::kNative,
    .dots_bytes = ByteDots::kNative,
    .panel_bytes = any_panel_bytes,
    .pack_panel = pack_panel,
    .pack_quantised_panel = pack_quantised_panel,
    .pack_compact = pack_compact,
    .unpack_row = unpack_row,
    .matmul = matmul,
    .rounded_floats = rounded_floats,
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
    .layer_norm = layer_norm,
    .rotate = rotate,
    .stream_logits = stream_logits,
    .weighted_sum = weighted_sum,
    .in_floats = {store_key_value, [](float*, int) {}, attend_block},
    .in_bfloat16 = {BFloat16Pairs::keep, BFloat16Pairs::round_query,
                    attend_in_pairs<BFloat16Pairs>},
    .in_integers = {IntegerPairs::keep, IntegerPairs::round_query, attend_in_pairs<IntegerPairs>},
    .merge_partial = merge_partial,
    .store_key = store_key,
    .pool_keys = pool_keys,
    .pair_rows = pair_rows,
    .score_index = score_index,
    .attend_listed = attend_listed,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .mamba2 = mamba2,
    .sample = sample,
    .read_only = read_only,
    .multiply_only = multiply_only,
    .dot_only = dot_only,
    .bfloat16_only = pairs_only<BFloat16Dots>,
    .shorts_only = pairs_only<ShortDots>,
};

}  // namespace playhead::PLAYHEAD_ISA
