// Bindings for recording ops and replaying them.
#pragma once

#include <nanobind/stl/vector.h>

#include "ops/arguments.h"
#include "python/weights.h"

namespace playhead {

inline StepBuffers view_step(Held& held, nb::handle buffers, int pages) {
  StepBuffers step{};
  step.pages = pages;
  const auto span = [&]<class T>(std::span<T>& field, const char* name) {
    field = held.span<T>(nb::getattr(buffers, name));
  };
  const auto grid = [&]<class T>(Grid<T>& field, const char* name) {
    field = held.grid<T>(nb::getattr(buffers, name));
  };
  span(step.counts, "counts");
  span(step.token_positions, "token_positions");
  span(step.token_slots, "token_slots");
  span(step.token_seats, "token_seats");
  span(step.token_ahead, "token_ahead");
  span(step.token_supplies, "token_supplies");
  grid(step.rope_offsets, "rope_offsets");
  grid(step.supplied, "supplied");
  span(step.sequence_offsets, "sequence_offsets");
  span(step.row_tokens, "row_tokens");
  span(step.row_masks, "row_masks");
  grid(step.masks, "masks");
  grid(step.page_table, "page_table");
  grid(step.state_table, "state_table");
  span(step.state_from, "state_from");
  span(step.state_to, "state_to");
  span(step.second_text, "second_text");
  span(step.pool_from, "pool_from");
  grid(step.history, "history");
  grid(step.bias_ids, "bias_ids");
  grid(step.bias_values, "bias_values");
  span(step.adapter_slot, "adapter_slot");
  span(step.bias_count, "bias_count");
  span(step.prompt_length, "prompt_length");
  span(step.top_k, "top_k");
  span(step.top_count, "top_count");
  span(step.prompt_top_count, "prompt_top_count");
  span(step.listed_count, "listed_count");
  grid(step.listed_ids, "listed_ids");
  span(step.processed, "processed");
  span(step.long_rope, "long_rope");
  span(step.temperature, "temperature");
  span(step.top_p, "top_p");
  span(step.min_p, "min_p");
  span(step.presence_penalty, "presence_penalty");
  span(step.frequency_penalty, "frequency_penalty");
  span(step.repetition_penalty, "repetition_penalty");
  span(step.seed, "seed");
  span(step.sampled_ids, "sampled_ids");
  span(step.sampled_logprobs, "sampled_logprobs");
  grid(step.top_ids, "top_ids");
  grid(step.top_logprobs, "top_logprobs");
  grid(step.vectors, "vectors");
  span(step.ranks, "ranks");
  grid(step.listed_logprobs, "listed_logprobs");
  return step;
}

inline Array::Kind kind_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = Code(dtype.code);
  return code == Code::Float  ? Array::Kind::floating
         : code == Code::Int  ? Array::Kind::signed_integer
         : code == Code::UInt ? Array::Kind::unsigned_integer
                              : Array::Kind::other;
}

inline Argument view_argument(Held& held, Handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::bool_>(object)) return {nb::cast<bool>(object)};
  if (nb::isinstance<nb::int_>(object)) return {nb::cast<int64_t>(object)};
  if (nb::isinstance<nb::float_>(object)) return {nb::cast<double>(object)};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  if (nb::isinstance<BoundMatrix>(object)) return {&held.matrix(object)};
  if (Dtype dtype; nb::try_cast(object, dtype, false)) return {dtype};
  if (nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object)) {
    Argument::List items;
    for (Handle item : object) items.push_back(view_argument(held, item));
    return {std::move(items)};
  }
  const auto array = held.array(object);
  std::vector<int> shape;
  for (size_t axis = 0; axis < array.ndim(); axis++) {
    require(array.shape(axis) < 1 << 30, "an array is too large");
    shape.push_back(int(array.shape(axis)));
  }
  return {Array{array.data(), kind_of(array.dtype()), array.itemsize(), array.size(), shape}};
}

struct BoundRecording {
  Held held;
  Recording to;

  BoundRecording(BoundSlots& adapters, Handle buffers, int pages, Part part)
      : to(adapters.slots, view_step(held, buffers, pages), part) {}

  void append(const std::string& op, nb::list inputs, nb::list outputs, nb::dict named) {
    Arguments given;
    for (Handle value : inputs) given.inputs.push_back(held.grid<float>(value));
    for (Handle value : outputs) given.outputs.push_back(held.grid<float>(value));
    for (const auto [name, value] : named) {
      given.named.emplace(nb::cast<std::string>(name), view_argument(held, value));
    }
    record_op(op, to, given);
  }

  std::vector<double> timed_replay() {
    std::vector<double> times;
    to.run(0, to.size(), &times);
    return times;
  }
};

inline void bind_recording(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<Part>(module, "Part").value("body", Part::body).value("head", Part::head);

  nb::class_<BoundRecording>(module, "Recording")
      .def(nb::init<BoundSlots&, Handle, int, Part>(), nb::keep_alive<1, 2>())
      .def("append", &BoundRecording::append)
      .def("__len__", [](const BoundRecording& self) { return self.to.size(); })
      .def(
          "replay", [](BoundRecording& self) { self.to.run(0, self.to.size()); }, Unlocked())
      .def("timed_replay", &BoundRecording::timed_replay, Unlocked())
      .def("launch", [](BoundRecording& self, size_t i) { self.to.run(i, i + 1); }, Unlocked());
}

}  // namespace playhead
