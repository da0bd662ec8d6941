// Bindings for matrices and adapters. Whatever takes long lets go of the GIL.
#pragma once

#include <nanobind/stl/string.h>

#include <tuple>

#include "adapter.h"
#include "python/held.h"
#include "round_weights.h"

namespace playhead {

struct BoundAdapter {
  Held held;
  Adapter adapter;
  bool in_use = false;

  explicit BoundAdapter(int vocab) : adapter{vocab, {}} {}

  void patch(const std::string& module, Handle weight, Handle row_ids, Handle rows, Handle down,
             Handle up, float scale, Handle output_scale, Handle bias) {
    require(!in_use, "adapter: it cannot change once it has been in a slot");
    const auto matrix = [&](Handle object) {
      return object.is_none() ? std::nullopt : std::optional(held.matrix(object));
    };
    adapter.patches.insert_or_assign(
        module, Patch{matrix(weight), held.span<const int32_t>(row_ids),
                      held.grid<const float>(rows), held.grid<const uint16_t>(down), matrix(up),
                      scale, held.span<const float>(output_scale), held.span<const float>(bias)});
  }
};

struct BoundSlots {
  AdapterSlots slots;
  std::map<int, nb::object> held;

  BoundSlots(Device& device, int count, int vocab, int largest_vocab)
      : slots(device, count, vocab, largest_vocab) {}

  void set(int slot, BoundAdapter* bound) {
    slots.set(slot, bound ? &bound->adapter : nullptr);
    if (bound) bound->in_use = true;
    held[slot] = bound ? nb::find(bound) : nb::none();
  }
};

inline void pack_floats(BoundMatrix& self, Handle tensor, bool use_pool) {
  Held held;
  const auto bytes = held.span<const uint8_t>(tensor);
  const nb::gil_scoped_release release;
  self.matrix.pack(bytes, use_pool);
}

inline void pack_quantised(BoundMatrix& self, Handle data, Handle output_bits, Handle input_bits,
                           Handle high_bits, Handle scales, Handle zeros, Handle minimums,
                           Handle factors, Handle minimum_factors, Handle order,
                           Handle input_scales) {
  Held held;
  const QuantisedTensor tensor{
      held.span<const uint8_t>(data),           held.span<const int64_t>(output_bits),
      held.span<const int64_t>(input_bits),     held.span<const int64_t>(high_bits),
      held.grid<const uint8_t>(scales),         held.grid<const uint8_t>(zeros),
      held.grid<const uint8_t>(minimums),       held.grid<const float>(factors),
      held.grid<const float>(minimum_factors),  self.held.span<const int32_t>(order),
      self.held.span<const float>(input_scales)};
  const nb::gil_scoped_release release;
  self.matrix.pack(tensor);
}

inline void pack_compact(BoundMatrix& self, Handle tensor, Dtype from, Handle input_scales) {
  Held held;
  const auto bytes = held.span<const uint8_t>(tensor);
  const auto scales = self.held.span<float>(input_scales);
  const nb::gil_scoped_release release;
  self.matrix.pack_compact(bytes, from, scales);
}

// Recordings refer to a matrix, so each then computes with what the other held.
inline void swap_matrices(BoundMatrix& self, BoundMatrix& other) {
  const auto form = [](const Matrix& of) {
    const PackedMatrix& shape = of.packed;
    return std::tie(of.device, shape.dtype, shape.outputs, shape.inputs, shape.group, shape.depth,
                    shape.has_zeros, shape.has_minimums, shape.takes);
  };
  require(form(self.matrix) == form(other.matrix), "matrix: the two differ in shape or type");
  const std::lock_guard lock(self.matrix.device->busy);
  std::swap(self, other);
}

inline void unpack(const BoundMatrix& self, int first, Handle out) {
  Held held;
  const Rows rows = held.grid<float>(out);
  const nb::gil_scoped_release release;
  self.matrix.unpack(first, rows);
}

inline void round_tensor(Device& device, Handle tensor, Dtype from, int inputs, Dtype to,
                         Handle values, Handle scales, Handle input_scales) {
  Held held;
  const auto bytes = held.span<const uint8_t>(tensor);
  const Rounded out{held.grid<uint8_t>(values), held.grid<float>(scales),
                    held.span<float>(input_scales)};
  const nb::gil_scoped_release release;
  round_weights(device, bytes, from, inputs, to, out);
}

inline void bind_weights(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<PackedMatrix>(module, "Shape")
      .def("__init__",
           [](PackedMatrix* self, Dtype dtype, int outputs, int inputs, int group, int depth,
              bool has_zeros, bool wide_scales) {
             *self = {nullptr, dtype,     outputs,     inputs,  group,
                      depth,   has_zeros, wide_scales, nullptr, nullptr};
           })
      .def_rw("has_minimums", &PackedMatrix::has_minimums)
      .def_rw("scale_type", &PackedMatrix::scale_type)
      .def_rw("span", &PackedMatrix::span)
      .def_rw("takes", &PackedMatrix::takes);

  nb::class_<BoundMatrix>(module, "Matrix")
      .def(nb::init<Device&, const PackedMatrix&, Handle>(), nb::keep_alive<1, 2>())
      .def("pack", pack_floats, "tensor"_a, "use_pool"_a)
      .def("pack_quantised", pack_quantised, "data"_a, "output_bits"_a, "input_bits"_a,
           "high_bits"_a.none(), "scales"_a, "zeros"_a.none(), "minimums"_a.none(),
           "factors"_a.none(), "minimum_factors"_a.none(), "order"_a.none(),
           "input_scales"_a.none())
      .def("pack_compact", pack_compact, "tensor"_a, "source"_a, "input_scales"_a.none())
      .def("swap", swap_matrices)
      .def("unpack", unpack);
  module.def("round_weights", round_tensor, "device"_a, "tensor"_a, "source"_a, "inputs"_a,
             "target"_a, "values"_a, "scales"_a, "input_scales"_a.none());

  nb::class_<BoundAdapter>(module, "Adapter")
      .def(nb::init<int>())
      .def("patch", &BoundAdapter::patch, "module"_a, "weight"_a.none(), "row_ids"_a.none(),
           "rows"_a.none(), "down"_a.none(), "up"_a.none(), "scale"_a, "output_scale"_a.none(),
           "bias"_a.none());

  nb::class_<BoundSlots>(module, "AdapterSlots")
      .def(nb::init<Device&, int, int, int>(), nb::keep_alive<1, 2>())
      .def("set", &BoundSlots::set, "slot"_a, "adapter"_a.none());
}

}  // namespace playhead
