// Compiled once per instruction set, with PLAYHEAD_ISA naming it.
#include "kernels/attention.h"
#include "kernels/ceilings.h"
#include "kernels/matmul.h"
#include "kernels/rowwise.h"
#include "kernels/sample.h"

#define PLAYHEAD_QUOTE(name) #name
#define PLAYHEAD_NAME(name) PLAYHEAD_QUOTE(name)

namespace playhead::PLAYHEAD_ISA {

extern const KernelTable kTable;
constinit const KernelTable kTable{
    .name = PLAYHEAD_NAME(PLAYHEAD_ISA),
    .panel = kPanel,
    .pack_panel = pack_panel,
    .unpack_row = unpack_row,
    .matmul = matmul,
    .add = add,
    .silu_gate = silu_gate,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .store_key_value = store_key_value,
    .attend_block = attend_block,
    .merge_partial = merge_partial,
    .sample = sample,
    .read_only = read_only,
    .multiply_only = multiply_only,
};

}  // namespace playhead::PLAYHEAD_ISA
