// Linear layers. A task sums a block of rows by outputs into scratch, then finishes it from there.
#include <algorithm>

#include "ops/projector.h"

namespace playhead {
namespace {

// Twelve tiles: enough reuse to hide reading the weights, while their inputs stay in the L2 cache.
constexpr int kBlockRows = 12 * kTileRows;
constexpr int kBlockOutputs = 256;
constexpr int kBlockFloats = kBlockRows * kBlockOutputs;

// Tasks for each thread, so that the last one to end is a small part of the op.
constexpr int kTasksPerThread = 8;

// Cuts rows by outputs into blocks. The cut changes who computes a sum, never its order.
class Blocking {
 public:
  // `all_outputs` counts every projection that runs in the same launch.
  Blocking(const Device& device, int rows, int all_outputs) : rows_(rows) {
    const int threads = device.pool.threads(), panel = device.kernels.panel;
    block_rows_ = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows);
    row_blocks_ = ceil_div(rows, block_rows_);
    const int wanted = ceil_div(threads * kTasksPerThread, row_blocks_);
    // Four panels make the widest tile; fewer only if threads would otherwise stand idle.
    int unit = 4 * panel;
    while (unit > panel && ceil_div(all_outputs, unit) * row_blocks_ < threads) unit /= 2;
    block_outputs_ = std::clamp(all_outputs / wanted / unit * unit, unit, kBlockOutputs);
  }

  int row_blocks() const { return row_blocks_; }
  int columns(int outputs) const { return ceil_div(outputs, block_outputs_); }

  Block block(int row_block, int column, int outputs) const {
    const int row = row_block * block_rows_, output = column * block_outputs_;
    return {row, std::min(block_rows_, rows_ - row), output,
            std::min(block_outputs_, outputs - output)};
  }

 private:
  int rows_, block_rows_, row_blocks_, block_outputs_;
};

}  // namespace

void record_linear(Recording& to, Rows x, const std::vector<Module>& modules,
                   std::optional<Rows> residual, std::vector<Rows> outs) {
  require(!outs.empty() && outs.size() == modules.size(), "linear: one output for each module");
  std::vector<int> widths;
  int all_outputs = 0;
  for (Rows out : outs) {
    to.expect(out, out.width, "linear: an output cannot hold every row");
    widths.push_back(out.width);
    all_outputs += out.width;
  }
  if (residual) {
    require(outs.size() == 1, "linear: a residual needs a single module");
    to.expect(*residual, all_outputs, "linear: the residual does not match the output");
  }
  Projector projector(to, x, modules, widths);
  const auto launch = [=, &device = to.device](int rows) mutable {
    projector.prepare(rows);
    const Blocking blocking(device, rows, all_outputs);
    int columns = 0;
    for (Rows out : outs) columns += blocking.columns(out.width);
    device.pool.run(blocking.row_blocks() * columns, [&](int task, int thread) {
      int column = task % columns, i = 0;
      while (column >= blocking.columns(outs[i].width)) column -= blocking.columns(outs[i++].width);
      const Block block = blocking.block(task / columns, column, outs[i].width);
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

void record_gated_linear(Recording& to, Rows x, const Module& gate, const Module& up, Rows out) {
  to.expect(out, out.width, "linear: an output cannot hold every row");
  Projector projector(to, x, {gate, up}, {out.width, out.width});
  const auto launch = [=, &device = to.device](int rows) mutable {
    projector.prepare(rows);
    const Blocking blocking(device, rows, out.width);
    const int columns = blocking.columns(out.width);
    device.pool.run(blocking.row_blocks() * columns, [&](int task, int thread) {
      const Block block = blocking.block(task / columns, task % columns, out.width);
      float* scratch = device.scratch(thread);
      const Rows gates = projector.project(0, block, scratch);
      const Rows ups = projector.project(1, block, scratch + kBlockFloats);
      for (int row = 0; row < block.rows; row++) {
        device.kernels.silu_gate(gates[row], ups[row],
                                 out[block.first_row + row] + block.first_output, block.outputs);
      }
    });
  };
  to.append(launch, 2 * kBlockFloats, projector.shared_floats());
}

}  // namespace playhead
