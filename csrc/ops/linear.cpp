// Linear layers. A task sums a block of rows by outputs into scratch, then finishes it from there.
#include <algorithm>

#include "ops/ops.h"

namespace playhead {
namespace {

// Twelve tiles: enough reuse to hide reading the weights, while their inputs stay in the L2 cache.
constexpr int kBlockRows = 12 * kTileRows;
constexpr int kBlockOutputs = 256;
constexpr int kBlockFloats = kBlockRows * kBlockOutputs;

// Tasks for each thread, so that the last one to end is a small part of the op.
constexpr int kTasksPerThread = 8;

struct Block {
  int first_row, rows;
  int first_output, outputs;
};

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

void check(const Recording& to, Rows x, const Projection& projection, Rows out) {
  const PackedMatrix& weight = projection.weight.packed;
  require(projection.weight.kernels == &to.device.kernels,
          "linear: the weight is packed for other kernels");
  to.expect(x, weight.inputs, "linear: the input does not match the weight");
  to.expect(out, weight.outputs, "linear: the output does not match the weight");
  require(projection.bias.empty() || int(projection.bias.size()) == weight.outputs,
          "linear: the bias does not match the weight");
}

// Leaves the block's sums, bias included, at the start of `scratch`.
Rows project(const KernelTable& kernels, Rows x, const Projection& projection, Block block,
             float* scratch) {
  const Rows sums{scratch, block.rows, round_up(block.outputs, kernels.panel)};
  kernels.matmul(projection.weight.packed, block.first_output / kernels.panel,
                 sums.width / kernels.panel, x[block.first_row], block.rows, sums.data, sums.width);
  for (int row = 0; row < block.rows && !projection.bias.empty(); row++) {
    kernels.add(sums[row], &projection.bias[block.first_output], sums[row], block.outputs);
  }
  return sums;
}

}  // namespace

void record_linear(Recording& to, Rows x, std::vector<Projection> projections,
                   std::optional<Rows> residual, std::vector<Rows> outs) {
  require(!outs.empty() && outs.size() == projections.size(), "linear: one output per projection");
  int all_outputs = 0;
  for (size_t i = 0; i < outs.size(); i++) {
    check(to, x, projections[i], outs[i]);
    all_outputs += outs[i].width;
  }
  if (residual) {
    require(outs.size() == 1, "linear: a residual needs a single projection");
    to.expect(*residual, all_outputs, "linear: the residual does not match the output");
  }
  const auto launch = [=, &device = to.device](int rows) {
    const Blocking blocking(device, rows, all_outputs);
    int columns = 0;
    for (Rows out : outs) columns += blocking.columns(out.width);
    device.pool.run(blocking.row_blocks() * columns, [&](int task, int thread) {
      int column = task % columns, i = 0;
      while (column >= blocking.columns(outs[i].width)) column -= blocking.columns(outs[i++].width);
      const Block block = blocking.block(task / columns, column, outs[i].width);
      const Rows sums = project(device.kernels, x, projections[i], block, device.scratch(thread));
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
  to.append(launch, kBlockFloats);
}

void record_gated_linear(Recording& to, Rows x, Projection gate, Projection up, Rows out) {
  check(to, x, gate, out);
  check(to, x, up, out);
  const auto launch = [=, &device = to.device](int rows) {
    const Blocking blocking(device, rows, out.width);
    const int columns = blocking.columns(out.width);
    device.pool.run(blocking.row_blocks() * columns, [&](int task, int thread) {
      const Block block = blocking.block(task / columns, task % columns, out.width);
      float* scratch = device.scratch(thread);
      const Rows gates = project(device.kernels, x, gate, block, scratch);
      const Rows ups = project(device.kernels, x, up, block, scratch + kBlockFloats);
      for (int row = 0; row < block.rows; row++) {
        device.kernels.silu_gate(gates[row], ups[row],
                                 out[block.first_row + row] + block.first_output, block.outputs);
      }
    });
  };
  to.append(launch, 2 * kBlockFloats);
}

}  // namespace playhead
