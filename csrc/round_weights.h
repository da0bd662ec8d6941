// Quantising at load, with no calibration data.
#pragma once

#include "matrix.h"

namespace playhead {

// A row-major tensor of floats.
struct FloatTensor {
  std::span<const uint8_t> bytes;
  Dtype dtype;
  int outputs, inputs;

  const uint8_t* row(int output) const { return &bytes[output * dtype_bytes(dtype) * inputs]; }
};

// The size of each input's weights, once every row is of size one. Training leaves small weights on
// inputs that run large, and there a block's common step would do the most harm.
// The caller holds the device, and has reserved a row of scratch.
// None is under `least` times the median.
void measure_inputs(Device& device, const FloatTensor& from, std::span<float> sizes,
                    float least = 1.f / 8);

// Turns those sizes into scales for a rotation, which spreads a row's error over all its inputs.
// The best scale is then the root of a weight's size over its input's. An input whose weights are
// small is larger than they are small, and one whose weights are large is seldom small.
void favour_large_inputs(std::span<float> sizes);

// weight[n][k] = (values[n][k] - middle) * scales[n][k / kBlockInputs] * input_scales[k]
struct Rounded {
  Grid<uint8_t> values;  // Padded to whole blocks.
  Rows scales;
  std::span<float> input_scales;  // May be empty.
};

// Quantises a row-major tensor of floats. The result does not depend on the number of threads.
void round_weights(Device& device, std::span<const uint8_t> tensor, Dtype from, int inputs,
                   Dtype to, const Rounded& out);

}  // namespace playhead
