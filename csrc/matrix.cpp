#include "matrix.h"

#include <algorithm>

#include "round_weights.h"

namespace playhead {
namespace {

constexpr int kLargestSide = 1 << 24;

// The largest offset, if all of them point at whole numbers of `width` bits.
int64_t checked_reach(std::span<const int64_t> offsets, int width) {
  const auto valid = [&](int64_t bit) { return bit >= 0 && bit < 1ll << 60 && bit % width == 0; };
  require(std::ranges::all_of(offsets, valid), "matrix: a bit offset is invalid");
  return std::ranges::max(offsets);
}

// Whether `multiply_integers` has a kernel for the matrix's groups and what they hold.
bool has_kernel(const PackedMatrix& shape) {
  using enum Dtype;
  const Dtype type = shape.dtype;
  const bool in_halves = shape.group == kBlockInputs / 2;
  if (in_halves ? type != int6 && type != fp4 : type == int6 || shape.group % kBlockInputs) {
    return false;
  }
  if (shape.has_zeros) return !shape.has_minimums && (type == int4 || type == int8);
  return !shape.has_minimums || type == int4 || type == int5;
}

bool is_compact(const PackedMatrix& shape) {
  return shape.takes == Inputs::bfloat16 || shape.takes == Inputs::rotated;
}

bool suits_inputs(const PackedMatrix& shape) {
  using enum Dtype;
  const Dtype type = shape.dtype;
  if (shape.takes == Inputs::blocks) return is_integer(type);
  if (shape.takes == Inputs::bfloat16) return type == bfloat16;
  return shape.takes == Inputs::floats ||
         (shape.inputs <= kMaxRotatedInputs &&
          (type == bfloat16 || type == float16 || type == int8 || type == int4));
}

}  // namespace

size_t dtype_bytes(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::fp8 ? 1 : 2;
}

size_t Matrix::bytes(const Device& device, const PackedMatrix& shape) {
  for (int side : {shape.outputs, shape.inputs, shape.depth}) {
    require(side > 0 && side <= kLargestSide, "matrix: a side must be from 1 to 2^24");
  }
  require(is_float(shape.dtype) ? shape.group == 0 : shape.group > 0 && shape.group <= kLargestSide,
          "matrix: the group does not suit the type");
  require(is_integer(shape.dtype)
              ? shape.depth >= shape.inputs && shape.depth % kBlockInputs == 0 && has_kernel(shape)
              : shape.depth == shape.inputs && !shape.has_zeros && !shape.has_minimums,
          "matrix: the depth does not suit the type");
  require(shape.span == 0 || (shape.span > 0 && shape.span <= 2 * kLargestSide &&
                              shape.scale_type != ScaleType::floats && is_integer(shape.dtype) &&
                              shape.span % std::max(shape.group, kBlockInputs) == 0),
          "matrix: the span of the factors does not suit the groups");
  require(suits_inputs(shape), "matrix: the form of the inputs does not suit the type");
  return ceil_div(shape.outputs, device.kernels.panel) * device.kernels.panel_bytes(shape);
}

Matrix::Matrix(Device& device, const PackedMatrix& shape, std::span<uint8_t> storage)
    : device(&device), packed(shape) {
  require(storage.size() >= bytes(device, shape), "matrix: storage is too small");
  require(reinterpret_cast<uintptr_t>(storage.data()) % 4 == 0, "matrix: storage is not aligned");
  packed.data = storage.data();
}

template <class Body>
void Matrix::each_panel(bool use_pool, const Body& body) {
  // Long runs, so that two threads seldom wait on the first touch of one huge page.
  const int panels = ceil_div(packed.outputs, device->kernels.panel);
  const int run = use_pool ? ceil_div(panels, device->pool.threads()) : panels;
  const auto pack_run = [&](int task, int) {
    for (int panel = task * run; panel < std::min(panels, (task + 1) * run); panel++) body(panel);
  };
  if (!use_pool) return pack_run(0, 0);
  const std::lock_guard lock(device->busy);
  device->pool.run(ceil_div(panels, run), pack_run);
}

void Matrix::pack(std::span<const uint8_t> tensor, bool use_pool) {
  require(is_float(packed.dtype) && !is_compact(packed) &&
              tensor.size() == size_t(packed.outputs) * packed.inputs * dtype_bytes(packed.dtype),
          "matrix: the tensor's size does not match its shape");
  each_panel(use_pool,
             [&](int panel) { device->kernels.pack_panel(tensor.data(), packed, panel); });
}

void Matrix::pack(const QuantisedTensor& tensor) {
  require(!is_float(packed.dtype) && !is_compact(packed),
          "matrix: the type is not a quantised one");
  const auto one_for = [&](int inputs, auto grid, int item = 1) {
    return grid.rows == packed.outputs && grid.width == item * ceil_div(packed.depth, inputs);
  };
  const int item = packed.scale_type == ScaleType::floats ? sizeof(float) : 1;
  require(one_for(packed.group, tensor.scales, item) &&
              (!packed.has_zeros || one_for(packed.group, tensor.zeros)) &&
              (!packed.has_minimums || one_for(packed.group, tensor.minimums, item)),
          "matrix: the scales or zero points do not match the shape");
  require(!packed.span || (one_for(packed.span, tensor.factors) &&
                           (!packed.has_minimums || one_for(packed.span, tensor.minimum_factors))),
          "matrix: the factors do not match the shape");
  const int width = packed.dtype == Dtype::int8 || packed.dtype == Dtype::fp8 ? 8 : 4;
  const int high_width = packed.dtype == Dtype::int5 ? 1 : packed.dtype == Dtype::int6 ? 2 : 0;
  require(std::ssize(tensor.output_bits) == packed.outputs &&
              std::ssize(tensor.input_bits) == packed.depth &&
              std::ssize(tensor.high_bits) == (high_width ? packed.depth : 0),
          "matrix: the offsets do not match the shape");
  const int64_t reach = std::max(checked_reach(tensor.input_bits, width),
                                 high_width ? checked_reach(tensor.high_bits, high_width) : 0);
  require(checked_reach(tensor.output_bits, width) + reach < 8 * std::ssize(tensor.data),
          "matrix: an offset is outside the tensor");
  if (!tensor.order.empty()) {
    require(is_integer(packed.dtype) && std::ssize(tensor.order) == packed.depth,
            "matrix: the order does not match the shape");
    packed.order = tensor.order.data();
  }
  if (!tensor.input_scales.empty()) {
    require(std::ssize(tensor.input_scales) == packed.inputs,
            "matrix: the input scales do not match the shape");
    packed.input_scales = tensor.input_scales.data();
  }
  const QuantisedSource source{
      tensor.data.data(),  tensor.output_bits.data(),   tensor.input_bits.data(),
      tensor.scales.data,  tensor.zeros.data,           tensor.minimums.data,
      tensor.factors.data, tensor.minimum_factors.data, tensor.high_bits.data()};
  each_panel(true, [&](int panel) { device->kernels.pack_quantised_panel(source, packed, panel); });
}

void Matrix::pack_compact(std::span<const uint8_t> tensor, Dtype from,
                          std::span<float> input_scales) {
  const bool rotates = packed.takes == Inputs::rotated;
  require(is_compact(packed) && is_float(from) && (rotates || from == Dtype::bfloat16) &&
              tensor.size() == size_t(packed.outputs) * packed.inputs * dtype_bytes(from) &&
              (input_scales.empty() || (rotates && std::ssize(input_scales) == packed.inputs)),
          "matrix: the tensor does not match its shape or its type");
  const KernelTable& kernels = device->kernels;
  const std::lock_guard lock(device->busy);
  const FlushSubnormals flush;
  if (rotates) device->reserve_scratch(size_t(kernels.panel) * (packed.inputs + kCompactPadding));
  if (!input_scales.empty()) {
    const FloatTensor source{tensor, from, packed.outputs, packed.inputs};
    const bool is_wide = is_float(packed.dtype);
    measure_inputs(*device, source, input_scales, is_wide ? 1.f / 4096 : 1.f / 8);
    if (!is_wide) favour_large_inputs(input_scales);
    // Rotation would drown the small weights of a large input. With none such, 12 bits need no
    // scales, and sibling linears can share their rounded inputs.
    if (!is_wide || std::ranges::min(input_scales) < 1.f / 16) {
      packed.input_scales = input_scales.data();
    }
  }
  const int panels = ceil_div(packed.outputs, kernels.panel);
  const int run = ceil_div(panels, device->pool.threads());
  device->pool.run(ceil_div(panels, run), [&](int task, int thread) {
    kernels.pack_compact({tensor.data(), from}, packed, task * run,
                         std::min(panels, (task + 1) * run), device->scratch(thread));
  });
}

void Matrix::unpack(int first, Rows out) const {
  require(first >= 0 && out.rows <= packed.outputs - first && out.width == packed.inputs,
          "matrix: the rows do not match the shape");
  for (int row = 0; row < out.rows; row++)
    device->kernels.unpack_row(packed, first + row, out[row]);
}

}  // namespace playhead
