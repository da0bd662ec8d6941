#include "matrix.h"

#include "arrays.h"

namespace playhead {

size_t dtype_bytes(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

size_t Matrix::bytes(const Device& device, Dtype dtype, int outputs, int inputs) {
  constexpr int kLargest = 1 << 24;
  require(outputs > 0 && outputs <= kLargest && inputs > 0 && inputs <= kLargest,
          "matrix: a side must be from 1 to 2^24");
  return size_t(round_up(outputs, device.kernels.panel)) * inputs * dtype_bytes(dtype);
}

Matrix::Matrix(Device& device, std::span<const uint8_t> tensor, Dtype dtype, int outputs,
               int inputs, std::span<uint8_t> storage)
    : kernels(&device.kernels), packed{storage.data(), dtype, outputs, inputs} {
  require(storage.size() >= bytes(device, dtype, outputs, inputs), "matrix: storage is too small");
  require(reinterpret_cast<uintptr_t>(storage.data()) % 4 == 0, "matrix: storage is not aligned");
  require(tensor.size() == size_t(outputs) * inputs * dtype_bytes(dtype),
          "matrix: the tensor's size does not match its shape");
  const std::lock_guard lock(device.busy);
  // Long runs, so that two threads seldom wait on the first touch of one huge page.
  const int panels = ceil_div(outputs, kernels->panel);
  const int run = ceil_div(panels, device.pool.threads());
  device.pool.run(ceil_div(panels, run), [&](int task, int) {
    for (int panel = task * run; panel < std::min(panels, (task + 1) * run); panel++) {
      kernels->pack_panel(tensor.data(), packed, panel);
    }
  });
}

}  // namespace playhead
