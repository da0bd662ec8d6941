#include "round_weights.h"

#include <algorithm>
#include <cmath>

namespace playhead {
namespace {

float median(std::span<const float> values) {
  std::vector<float> sorted(values.begin(), values.end());
  const auto middle = sorted.begin() + sorted.size() / 2;
  std::ranges::nth_element(sorted, middle);
  return *middle;
}

}  // namespace

void measure_inputs(Device& device, const FloatTensor& from, std::span<float> sizes, float least) {
  const int parts = std::min(from.outputs, 32), inputs = from.inputs;
  std::vector<float> squares(size_t(parts) * inputs);
  device.pool.run(parts, [&](int part, int thread) {
    const KernelTable& kernels = device.kernels;
    float *row = device.scratch(thread), *sums = &squares[size_t(part) * inputs];
    for (int output = from.outputs * part / parts; output < from.outputs * (part + 1) / parts;
         output++) {
      kernels.widen(from.row(output), from.dtype, inputs, row);
      const float share = 1 / (kernels.dot(row, row, inputs) + 1e-30f);
      for (int k = 0; k < inputs; k++) sums[k] += row[k] * row[k] * share;
    }
  });
  for (int k = 0; k < inputs; k++) {
    float sum = 0;
    for (int part = 0; part < parts; part++) sum += squares[size_t(part) * inputs + k];
    // A weight that is not finite still reaches its block's scale.
    sizes[k] = std::isfinite(sum) ? std::sqrt(sum * inputs / from.outputs) : 1;
  }
  // An input that is all but unused must not vanish when inputs are rounded.
  const float usual = median(sizes);
  for (float& size : sizes) size = std::max({size, usual * least, 1e-4f});
}

void favour_large_inputs(std::span<float> sizes) {
  const float usual = median(sizes);
  for (float& size : sizes) {
    const float ratio = size / usual;
    size = std::min(ratio, 1.f) * std::sqrt(std::sqrt(ratio));
  }
}

void round_weights(Device& device, std::span<const uint8_t> tensor, Dtype from, int inputs,
                   Dtype to, const Rounded& out) {
  const auto& [values, scales, input_scales] = out;
  require(is_float(from) && (to == Dtype::int4 || to == Dtype::int8) && inputs > 0 &&
              inputs <= 1 << 24 && values.rows > 0 && values.rows <= 1 << 24 &&
              tensor.size() == values.rows * dtype_bytes(from) * inputs &&
              scales.rows == values.rows && values.width == round_up(inputs, kBlockInputs) &&
              scales.width == values.width / kBlockInputs &&
              (input_scales.empty() || std::ssize(input_scales) == inputs),
          "round_weights: the shapes or types do not match");
  constexpr int kRows = kMaxLanes;  // So that a task's blocks fill whole vectors.
  const FloatTensor source{tensor, from, values.rows, inputs};
  const std::lock_guard lock(device.busy);
  device.reserve_scratch(size_t(kRows) * values.width);
  const FlushSubnormals flush;
  std::vector<float> inverses(inputs, 1);
  if (!input_scales.empty()) {
    measure_inputs(device, source, input_scales);
    for (int k = 0; k < inputs; k++) inverses[k] = 1 / input_scales[k];
  }
  device.pool.run(ceil_div(source.outputs, kRows), [&](int task, int thread) {
    const KernelTable& kernels = device.kernels;
    const int first = task * kRows;
    const Rows floats{device.scratch(thread), std::min(kRows, source.outputs - first),
                      out.values.width};
    for (int row = 0; row < floats.rows; row++) {
      kernels.widen(source.row(first + row), from, inputs, floats[row]);
      kernels.multiply(floats[row], inverses.data(), floats[row], inputs);
      std::fill(floats[row] + inputs, floats[row + 1], 0.f);
    }
    kernels.round_weights(floats.data, floats.rows * out.scales.width, to == Dtype::int4 ? 4 : 8,
                          out.values[first], out.scales[first]);
  });
}

}  // namespace playhead
