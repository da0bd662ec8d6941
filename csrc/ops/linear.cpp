// Linear layers. A task sums a block of rows by outputs into scratch, then finishes it from there.
#include <algorithm>

#include "ops/projector.h"

namespace playhead {

void record_linear(Recording& to, Rows x, const std::vector<Module>& modules,
                   std::optional<Rows> residual, std::vector<Rows> outs) {
  require(!outs.empty() && outs.size() == modules.size(), "linear: one output for each module");
  std::vector<int> widths;
  for (Rows out : outs) {
    to.expect(out, out.width, "linear: an output cannot hold every row");
    widths.push_back(out.width);
  }
  if (residual) {
    require(outs.size() == 1, "linear: a residual needs a single module");
    to.expect(*residual, widths[0], "linear: the residual does not match the output");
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
        } else {
          std::copy_n(sums[row], block.outputs, out);
        }
      }
    });
  };
  to.append(launch, kBlockFloats, projector.shared_floats());
}

void record_gated_linear(Recording& to, Rows x, const Module& gate, const Module& up, bool gelu,
                         Rows out) {
  to.expect(out, out.width, "linear: an output cannot hold every row");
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
        activate(gates[row], ups[row], out[block.first_row + row] + block.first_output,
                 block.outputs);
      }
    });
  };
  to.append(launch, 2 * kBlockFloats, projector.shared_floats());
}

}  // namespace playhead
