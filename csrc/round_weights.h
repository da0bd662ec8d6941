// Quantising at load, with no calibration data.
#pragma once

#include "matrix.h"

namespace playhead {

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
