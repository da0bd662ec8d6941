// A weight repacked for one device's kernels.
#pragma once

#include <span>

#include "device.h"

namespace playhead {

size_t dtype_bytes(Dtype dtype);

struct Matrix {
  // The bytes that `storage` must have.
  static size_t bytes(const Device& device, Dtype dtype, int outputs, int inputs);

  // Packs a row-major [outputs, inputs] tensor into `storage`, which must outlive the matrix.
  Matrix(Device& device, std::span<const uint8_t> tensor, Dtype dtype, int outputs, int inputs,
         std::span<uint8_t> storage);

  const KernelTable* kernels;
  PackedMatrix packed;
};

}  // namespace playhead
