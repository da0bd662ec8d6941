// Linear layers. A task sums a block of rows by outputs into scratch, then finishes it from there.
#include <algorithm>

#include "ops/projector.h"

namespace playhead {
namespace {

// Covers the outputs with calls of body(module, block, scratch), on all threads.
template <class Body>
void each_block(Device& device, int rows, std::span<const int> widths, const Body& body) {
  const Blocking blocking(device.pool.threads(), device.kernels.panel, rows, widths);
  device.pool.split(blocking.units(), [&](int first, int end, int thread) {
    blocking.each_block(
        first, end, [&](int module, Block block) { body(module, block, device.scratch(thread)); });
  });
}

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
  const auto launch = [=, &device = to.device](int rows) mutable {
    projector.prepare(rows);
    each_block(device, rows, widths, [&](int i, Block block, float* scratch) {
      const Rows sums = projector.project(i, block, scratch);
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
  const auto launch = [=, &device = to.device](int rows) mutable {
    projector.prepare(rows);
    each_block(device, rows, widths, [&](int, Block block, float* scratch) {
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
