// A weight repacked for one device's kernels.
#pragma once

#include <span>

#include "arrays.h"
#include "device.h"

namespace playhead {

size_t dtype_bytes(Dtype dtype);

constexpr bool is_float(Dtype dtype) {
  return dtype == Dtype::bfloat16 || dtype == Dtype::float16 || dtype == Dtype::float32;
}

// Whether the integer kernels take it: as it is, or through a table of its codes.
constexpr bool is_integer(Dtype dtype) { return !is_float(dtype) && dtype != Dtype::fp8; }

// A checkpoint's quantised tensor; QuantisedSource and PackedMatrix say what each part means.
struct QuantisedTensor {
  std::span<const uint8_t> data;
  std::span<const int64_t> output_bits, input_bits;
  std::span<const int64_t> high_bits;
  Grid<const uint8_t> scales, zeros, minimums;  // Floats are given as their bytes.
  Grid<const float> factors, minimum_factors;
  std::span<const int32_t> order;
  std::span<const float> input_scales;
};

class Matrix {
 public:
  // The bytes of storage that a matrix of this shape needs.
  static size_t bytes(const Device& device, const PackedMatrix& shape);

  // `storage` must outlive the matrix.
  Matrix(Device& device, const PackedMatrix& shape, std::span<uint8_t> storage);

  // Packs a row-major tensor of floats. Without `use_pool` it waits for no step and delays none.
  void pack(std::span<const uint8_t> tensor, bool use_pool);
  // `tensor.order` and `tensor.input_scales` must outlive the matrix.
  void pack(const QuantisedTensor& tensor);
  // Packs floats for a matrix that takes bfloat16 or rotated inputs. If there are `input_scales`,
  // it fills them, and they must outlive the matrix.
  void pack_compact(std::span<const uint8_t> tensor, Dtype from, std::span<float> input_scales);
  // Fills `out` with the rows from `first`, exactly as the kernels multiply by them.
  void unpack(int first, Rows out) const;

  Device* device;
  PackedMatrix packed;

 private:
  template <class Body>
  void each_panel(bool use_pool, const Body& body);
};

}  // namespace playhead
