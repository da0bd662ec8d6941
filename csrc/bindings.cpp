// The Python face of the CPU backend; _native.pyi describes it. Python owns every array, and each
// object here holds on to those that it points into.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ops/ops.h"

namespace nb = nanobind;

namespace playhead {
namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// Views of Python's arrays, which stay alive as long as this does.
class Held {
 public:
  template <class T>
  std::span<T> span(nb::handle object) {
    const auto array = hold<T, 1>(object);
    return {array.data(), array.size()};
  }

  template <class T>
  Grid<T> grid(nb::handle object) {
    const auto array = hold<T, 2>(object);
    require(array.shape(0) < 1 << 30 && array.shape(1) < 1 << 30, "an array is too large");
    return {array.data(), int(array.shape(0)), int(array.shape(1))};
  }

  const Matrix& matrix(nb::handle object);

 private:
  // Never converts: kernels would go on using a copy that Python cannot see.
  template <class T, int Dimensions>
  Array<T, Dimensions> hold(nb::handle object) {
    Array<T, Dimensions> array;
    require(nb::try_cast(object, array, false) && array.is_valid(),
            "an array has the wrong type, rank or layout");
    objects_.push_back(nb::borrow(object));
    return array;
  }

  std::vector<nb::object> objects_;
};

struct BoundMatrix {
  Held held;
  std::optional<Matrix> matrix;

  BoundMatrix(Device& device, nb::handle tensor, Dtype dtype, int outputs, int inputs,
              nb::handle storage) {
    Held briefly;
    const auto from = briefly.span<const uint8_t>(tensor);
    const auto to = held.span<uint8_t>(storage);
    const nb::gil_scoped_release release;
    matrix.emplace(device, from, dtype, outputs, inputs, to);
  }
};

const Matrix& Held::matrix(nb::handle object) {
  require(nb::isinstance<BoundMatrix>(object), "a weight is not a Matrix");
  objects_.push_back(nb::borrow(object));
  return *nb::cast<const BoundMatrix&>(object).matrix;
}

StepBuffers view_step(Held& held, nb::handle buffers, int vocab, int pages) {
  StepBuffers step{};
  step.vocab = vocab;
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
  span(step.sequence_offsets, "sequence_offsets");
  span(step.row_tokens, "row_tokens");
  grid(step.page_table, "page_table");
  grid(step.history, "history");
  grid(step.bias_ids, "bias_ids");
  grid(step.bias_values, "bias_values");
  span(step.bias_count, "bias_count");
  span(step.prompt_length, "prompt_length");
  span(step.top_k, "top_k");
  span(step.top_count, "top_count");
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
  using Handle = nb::handle;
  using WeightAndBias = std::pair<nb::object, std::optional<nb::object>>;

  Held held;
  Recording to;

  BoundRecording(Device& device, Handle buffers, int vocab, int pages, Part part)
      : to(device, view_step(held, buffers, vocab, pages), part) {}

  Rows rows(Handle value) { return held.grid<float>(value); }
  Floats floats(Handle vector) { return held.span<const float>(vector); }
  Projection projection(const WeightAndBias& pair) {
    return {held.matrix(pair.first), pair.second ? floats(*pair.second) : Floats{}};
  }

  void embed(Handle table, Handle out) { record_embed(to, held.matrix(table), rows(out)); }
  void take_rows(Handle x, Handle out) { record_take_rows(to, rows(x), rows(out)); }
  void add(Handle a, Handle b, Handle out) { record_add(to, rows(a), rows(b), rows(out)); }
  void gated(Handle gate, Handle up, Handle out) {
    record_gated(to, rows(gate), rows(up), rows(out));
  }
  void rms_norm(Handle x, Handle weight, float eps, Handle out) {
    record_rms_norm(to, rows(x), floats(weight), eps, rows(out));
  }
  void angles(Handle frequencies, float scale, Handle out) {
    record_angles(to, floats(frequencies), scale, rows(out));
  }
  void rope(Handle x, Handle angles, Handle out) {
    record_rope(to, rows(x), rows(angles), rows(out));
  }
  void linear(Handle x, const std::vector<WeightAndBias>& pairs,
              const std::vector<nb::object>& outs, const std::optional<nb::object>& residual) {
    std::vector<Projection> projections;
    std::vector<Rows> outputs;
    for (const WeightAndBias& pair : pairs) projections.push_back(projection(pair));
    for (Handle out : outs) outputs.push_back(rows(out));
    record_linear(to, rows(x), projections,
                  residual ? std::optional(rows(*residual)) : std::nullopt, outputs);
  }
  void gated_linear(Handle x, const WeightAndBias& gate, const WeightAndBias& up, Handle out) {
    record_gated_linear(to, rows(x), projection(gate), projection(up), rows(out));
  }
  void attention(Handle q, Handle k, Handle v, Handle cache, Dtype dtype, int heads, int dim,
                 float scale, int window, Handle out) {
    record_attention(to, rows(q), rows(k), rows(v), {held.span<uint8_t>(cache), dtype, heads, dim},
                     scale, window, rows(out));
  }
  void sample(Handle logits) { record_sample(to, rows(logits)); }
};

}  // namespace
}  // namespace playhead

NB_MODULE(_native, module) {
  using namespace playhead;
  using namespace nb::literals;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  // An engine that is still open when the interpreter exits is no leak.
  nb::set_leak_warnings(false);

  module.def("runnable_kernels", [] {
    std::vector<std::string> names;
    for (const KernelTable* table : runnable_tables()) names.push_back(table->name);
    return names;
  });

  nb::enum_<Dtype>(module, "Dtype")
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16)
      .value("float32", Dtype::float32);
  nb::enum_<Part>(module, "Part").value("body", Part::body).value("head", Part::head);

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def("matrix_bytes", &Matrix::bytes)
      .def("read_only",
           [](Device& self, nb::handle bytes) {
             return self.read_only(Held().span<const uint8_t>(bytes));
           })
      .def("multiply_only", &Device::multiply_only);

  nb::class_<BoundMatrix>(module, "Matrix")
      .def(nb::init<Device&, nb::handle, Dtype, int, int, nb::handle>());

  nb::class_<BoundRecording>(module, "Recording")
      .def(nb::init<Device&, nb::handle, int, int, Part>(), nb::keep_alive<1, 2>())
      .def("embed", &BoundRecording::embed)
      .def("take_rows", &BoundRecording::take_rows)
      .def("add", &BoundRecording::add)
      .def("gated", &BoundRecording::gated)
      .def("rms_norm", &BoundRecording::rms_norm)
      .def("angles", &BoundRecording::angles)
      .def("rope", &BoundRecording::rope)
      .def("linear", &BoundRecording::linear, "x"_a, "projections"_a, "outs"_a, "residual"_a.none())
      .def("gated_linear", &BoundRecording::gated_linear)
      .def("attention", &BoundRecording::attention)
      .def("sample", &BoundRecording::sample)
      .def("__len__", [](const BoundRecording& self) { return self.to.size(); })
      .def(
          "replay", [](BoundRecording& self) { self.to.run(0, self.to.size()); }, Unlocked())
      .def("launch", [](BoundRecording& self, size_t i) { self.to.run(i, i + 1); }, Unlocked());
}
