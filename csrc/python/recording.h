// Bindings for recording ops and replaying them.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/ops.h"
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
  span(step.token_supplies, "token_supplies");
  grid(step.supplied, "supplied");
  span(step.sequence_offsets, "sequence_offsets");
  span(step.row_tokens, "row_tokens");
  span(step.row_masks, "row_masks");
  grid(step.masks, "masks");
  grid(step.page_table, "page_table");
  grid(step.state_table, "state_table");
  span(step.state_from, "state_from");
  span(step.state_to, "state_to");
  grid(step.history, "history");
  grid(step.bias_ids, "bias_ids");
  grid(step.bias_values, "bias_values");
  span(step.adapter_slot, "adapter_slot");
  span(step.bias_count, "bias_count");
  span(step.prompt_length, "prompt_length");
  span(step.top_k, "top_k");
  span(step.top_count, "top_count");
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
  return step;
}

struct BoundRecording {
  using NameWeightBias = std::tuple<std::string, nb::object, std::optional<nb::object>>;

  Held held;
  Recording to;

  BoundRecording(BoundSlots& adapters, Handle buffers, int pages, Part part)
      : to(adapters.slots, view_step(held, buffers, pages), part) {}

  Rows rows(Handle value) { return held.grid<float>(value); }
  std::optional<Rows> maybe(Handle value) {
    return value.is_none() ? std::nullopt : std::optional(rows(value));
  }
  std::vector<Rows> all(const std::vector<nb::object>& values) {
    std::vector<Rows> found;
    for (Handle value : values) found.push_back(rows(value));
    return found;
  }
  Floats floats(Handle vector) { return held.span<const float>(vector); }
  Module module(const NameWeightBias& parts) {
    const auto& [name, weight, bias] = parts;
    return {name, held.matrix(weight), bias ? floats(*bias) : Floats{}};
  }
  std::vector<Module> modules(const std::vector<NameWeightBias>& listed) {
    std::vector<Module> found;
    for (const NameWeightBias& parts : listed) found.push_back(module(parts));
    return found;
  }

  void embed(const NameWeightBias& table, Handle out) {
    record_embed(to, module(table), rows(out));
  }
  void supply(Handle x, Handle out) { record_supply(to, rows(x), rows(out)); }
  void take_rows(Handle x, Handle out) { record_take_rows(to, rows(x), rows(out)); }
  void add(Handle a, Handle b, Handle out) { record_add(to, rows(a), rows(b), rows(out)); }
  void gated(Handle gate, Handle up, bool gelu, Handle out) {
    record_gated(to, rows(gate), rows(up), gelu, rows(out));
  }
  void scale(Handle x, float factor, Handle out) { record_scale(to, rows(x), factor, rows(out)); }
  void split(Handle x, int heads, const std::vector<nb::object>& outs) {
    record_split(to, rows(x), heads, all(outs));
  }
  void join(Handle a, Handle b, Handle out) { record_join(to, rows(a), rows(b), rows(out)); }
  void recall(Handle x, Handle kept, Handle out) {
    record_recall(to, maybe(x), rows(kept), rows(out));
  }
  void keep(Handle x, Handle kept) { record_keep(to, rows(x), rows(kept)); }
  void rms_norm(Handle x, const std::string& name, Handle weight, float eps, Handle out) {
    record_rms_norm(to, rows(x), name, floats(weight), eps, rows(out));
  }
  void angles(Handle frequencies, float scale, Handle out) {
    record_angles(to, rows(frequencies), scale, rows(out));
  }
  void rope(Handle x, Handle angles, int head_dim, bool interleaved, Handle out) {
    record_rope(to, rows(x), rows(angles), head_dim, interleaved, rows(out));
  }
  void linear(Handle x, const std::vector<NameWeightBias>& listed,
              const std::vector<nb::object>& outs, Handle residual) {
    record_linear(to, rows(x), modules(listed), maybe(residual), all(outs));
  }
  void gated_linear(Handle x, const NameWeightBias& gate, const NameWeightBias& up, bool gelu,
                    Handle out) {
    record_gated_linear(to, rows(x), module(gate), module(up), gelu, rows(out));
  }
  void route(Handle logits, Handle bias, Routing how, Handle weights, Handle ids) {
    record_route(to, rows(logits), floats(bias), how, rows(weights), rows(ids));
  }
  void grouped(Handle x, Handle ids, const std::vector<NameWeightBias>& listed, Handle out) {
    record_grouped(to, rows(x), maybe(ids), modules(listed), rows(out));
  }
  void combine(Handle x, Handle weights, Handle out) {
    record_combine(to, rows(x), rows(weights), rows(out));
  }
  void attention(Handle q, Handle k, Handle v, Handle q_tail, Handle cache, size_t offset,
                 Dtype dtype, int heads, int dim, AttentionWindow sight, Handle out) {
    record_attention(to, rows(q), rows(k), rows(v), maybe(q_tail),
                     {held.grid<uint8_t>(cache), offset, dtype, heads, dim}, sight, rows(out));
  }
  void sample(Handle logits) { record_sample(to, rows(logits)); }

  std::vector<double> timed_replay() {
    std::vector<double> times;
    to.run(0, to.size(), &times);
    return times;
  }
};

inline void bind_recording(nb::module_& module) {
  using namespace nb::literals;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<Part>(module, "Part").value("body", Part::body).value("head", Part::head);

  nb::class_<AttentionWindow>(module, "AttentionWindow")
      .def("__init__", [](AttentionWindow* self, float scale, int window, int first_key) {
        *self = {scale, window, first_key};
      });
  nb::class_<Routing>(module, "Routing")
      .def("__init__",
           [](Routing* self, int groups, int kept_groups, bool sigmoid, bool normalises,
              float scale) { *self = {groups, kept_groups, sigmoid, normalises, scale}; });

  nb::class_<BoundRecording>(module, "Recording")
      .def(nb::init<BoundSlots&, Handle, int, Part>(), nb::keep_alive<1, 2>())
      .def("embed", &BoundRecording::embed)
      .def("supply", &BoundRecording::supply)
      .def("take_rows", &BoundRecording::take_rows)
      .def("add", &BoundRecording::add)
      .def("gated", &BoundRecording::gated)
      .def("rms_norm", &BoundRecording::rms_norm)
      .def("angles", &BoundRecording::angles)
      .def("rope", &BoundRecording::rope)
      .def("linear", &BoundRecording::linear, "x"_a, "modules"_a, "outs"_a, "residual"_a.none())
      .def("gated_linear", &BoundRecording::gated_linear)
      .def("scale", &BoundRecording::scale)
      .def("split", &BoundRecording::split)
      .def("join", &BoundRecording::join)
      .def("recall", &BoundRecording::recall, "x"_a.none(), "kept"_a, "out"_a)
      .def("keep", &BoundRecording::keep)
      .def("route", &BoundRecording::route, "logits"_a, "bias"_a.none(), "how"_a, "weights"_a,
           "ids"_a)
      .def("grouped", &BoundRecording::grouped, "x"_a, "ids"_a.none(), "modules"_a, "out"_a)
      .def("combine", &BoundRecording::combine)
      .def("attention", &BoundRecording::attention, "q"_a, "k"_a, "v"_a, "q_tail"_a.none(),
           "cache"_a, "offset"_a, "dtype"_a, "key_heads"_a, "dim"_a, "sight"_a, "out"_a)
      .def("sample", &BoundRecording::sample)
      .def("__len__", [](const BoundRecording& self) { return self.to.size(); })
      .def(
          "replay", [](BoundRecording& self) { self.to.run(0, self.to.size()); }, Unlocked())
      .def("timed_replay", &BoundRecording::timed_replay, Unlocked())
      .def("launch", [](BoundRecording& self, size_t i) { self.to.run(i, i + 1); }, Unlocked());
}

}  // namespace playhead
