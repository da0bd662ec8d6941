// Looks up each token's row, as its adapter has it.
#include <algorithm>

#include "ops/ops.h"

namespace playhead {
namespace {

void look_up(const KernelTable& kernels, const Matrix& base, const Patch& patch, int id,
             float* out) {
  const PackedMatrix& table = (patch.weight ? *patch.weight : base).packed;
  const auto replaced = std::ranges::lower_bound(patch.row_ids, id);
  if (replaced != patch.row_ids.end() && *replaced == id) {
    std::copy_n(patch.rows[int(replaced - patch.row_ids.begin())], table.inputs, out);
  } else if (id < table.outputs) {
    kernels.unpack_row(table, id, out);
  } else {
    std::fill_n(out, table.inputs, 0.f);
  }
}

void record_embed(Recording& to, const Arguments& given) {
  const Rows out = given.output(0);
  const auto table = given.get<Module>("table");
  const auto alias = given.get<int>("alias"), meant = given.get<int>("meant");
  require(meant >= 0 && meant <= alias, "an alias must stand for a lower id");
  require(to.part == Part::body, "it belongs to the body");
  require(table.weight.device == &to.device, "the table is packed for another device");
  to.expect(out, table.weight.packed.inputs, "the output does not match the table");
  const int site = to.adapters.add_site({table.name, Site::embedding, 0, out.width});
  const int padded = round_up(out.width, to.device.kernels.panel);

  const auto launch = [=, &to](int rows) {
    const KernelTable& kernels = to.device.kernels;
    constexpr int kRows = 4;
    to.device.pool.run(ceil_div(rows, kRows), [&](int task, int thread) {
      float *sums = to.device.scratch(thread), *shrunk = sums + padded;
      for (int row = task * kRows; row < std::min(rows, (task + 1) * kRows); row++) {
        static const Patch kUnchanged;
        const Patch* found = to.adapters.patch(to.adapter_slot(row), site);
        const Patch& patch = found ? *found : kUnchanged;
        const int given_id = to.step.token_id(row), id = given_id == alias ? meant : given_id;
        look_up(kernels, table.weight, patch, id, sums);
        if (const int rank = patch.rank()) {
          kernels.widen(patch.down[id], Dtype::float16, rank, shrunk);
          for (int i = 0; i < rank; i++) shrunk[i] *= patch.scale;
          kernels.matmul(patch.up->packed, {0, padded / kernels.panel, shrunk, 1, sums, 0, true});
        }
        if (!patch.output_scale.empty()) {
          kernels.multiply(sums, patch.output_scale.data(), sums, out.width);
        }
        std::copy_n(sums, out.width, out[row]);
      }
    });
  };
  to.append(launch, padded + kMaxRank);
}

const Registration kEmbed("embed", record_embed);

}  // namespace
}  // namespace playhead
