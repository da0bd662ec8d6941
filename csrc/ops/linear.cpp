// Linear layers. A task sums a block of rows by outputs into scratch, then finishes it from there.
#include <algorithm>

#include "ops/projector.h"

namespace playhead {
namespace {

// Several projections of one input, each to its own output; a residual needs just one. An
// output may be wider than its weight, to leave room for the tokens that adapters add.
template <bool Gelu>
void record_linear(Recording& to, const Arguments& given) {
  const Rows x = given.input(0);
  const std::optional<Rows> residual = given.optional_input(1);
  const std::vector<Rows> outs = given.outputs;
  const auto modules = given.get<std::vector<Module>>("modules");
  require(!outs.empty() && outs.size() == modules.size(), "one output for each module");
  std::vector<int> widths;
  for (Rows out : outs) {
    to.expect(out, out.width, "an output cannot hold every row");
    widths.push_back(out.width);
  }
  if (residual) {
    require(outs.size() == 1, "a residual needs a single module");
    to.expect(*residual, widths[0], "the residual does not match the output");
  }
  Projector projector(to, x, modules, widths);
  const auto launch = [=, &device = to.device, tasks = std::vector<Task>()](int rows) mutable {
    projector.prepare(rows);
    cut_tasks(device.pool.threads(), device.kernels.panel, rows, widths, tasks);
    device.pool.run(int(tasks.size()), [&](int task, int thread) {
      const auto [i, block] = tasks[task];
      const Rows sums = projector.project(i, block, device.scratch(thread));
      for (int row = 0; row < block.rows; row++) {
        float* out = outs[i][block.first_row + row] + block.first_output;
        if (residual) {
          const float* skipped = (*residual)[block.first_row + row] + block.first_output;
          device.kernels.add(skipped, sums[row], out, block.outputs);
        } else if (Gelu) {
          device.kernels.elementwise({Arithmetic::exact_gelu, 0, 0}, sums[row], nullptr, out,
                                     block.outputs);
        } else {
          std::copy_n(sums[row], block.outputs, out);
        }
      }
    });
  };
  to.append(launch, kBlockFloats, projector.shared_floats());
}

void record_gated_linear(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  const Module gate = given.get<Module>("gate"), up = given.get<Module>("up");
  const auto gelu = given.get<bool>("gelu");
  const auto limit = given.get<float>("limit");
  to.expect(out, out.width, "an output cannot hold every row");
  Projector projector(to, x, {gate, up}, {out.width, out.width});
  const std::vector<int> widths{out.width};
  const auto activate = gelu ? to.device.kernels.gelu_gate : to.device.kernels.silu_gate;
  const auto launch = [=, &device = to.device, tasks = std::vector<Task>()](int rows) mutable {
    projector.prepare(rows);
    cut_tasks(device.pool.threads(), device.kernels.panel, rows, widths, tasks);
    device.pool.run(int(tasks.size()), [&](int task, int thread) {
      const Block block = tasks[task].block;
      float* scratch = device.scratch(thread);
      const Rows gates = projector.project(0, block, scratch);
      const Rows ups = projector.project(1, block, scratch + kBlockFloats);
      for (int row = 0; row < block.rows; row++) {
        activate(gates[row], ups[row], limit, out[block.first_row + row] + block.first_output,
                 block.outputs);
      }
    });
  };
  to.append(launch, 2 * kBlockFloats, projector.shared_floats());
}

const Registration kLinear("linear", record_linear<false>);
const Registration kGeluLinear("gelu_linear", record_linear<true>);
const Registration kGatedLinear("gated_linear", record_gated_linear);

}  // namespace
}  // namespace playhead
