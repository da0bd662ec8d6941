// The Python face of the CPU backend; _native.pyi describes it.
#include "python/recording.h"
#include "self_check.h"

NB_MODULE(_native, module) {
  using namespace playhead;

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
      .value("float32", Dtype::float32)
      .value("fp8", Dtype::fp8)
      .value("int8", Dtype::int8)
      .value("int4", Dtype::int4)
      .value("int5", Dtype::int5)
      .value("int6", Dtype::int6)
      .value("fp4", Dtype::fp4)
      .value("nl4", Dtype::nl4);

  nb::enum_<ScaleType>(module, "ScaleType")
      .value("float", ScaleType::floats)
      .value("int8", ScaleType::int8)
      .value("e4m3", ScaleType::e4m3)
      .value("e8m0", ScaleType::e8m0);

  nb::enum_<Inputs>(module, "Inputs")
      .value("floats", Inputs::floats)
      .value("blocks", Inputs::blocks)
      .value("bfloat16", Inputs::bfloat16)
      .value("rotated", Inputs::rotated);

  module.attr("MAX_ROTATED_INPUTS") = kMaxRotatedInputs;

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, bool>(), nb::arg("kernels"), nb::arg("threads"),
           nb::arg("exact") = false)
      .def_ro("exact", &Device::exact)
      .def_prop_ro("dots_bfloat16", [](const Device& self) { return self.kernels.dots_bfloat16; })
      .def_prop_ro("dots_shorts", [](const Device& self) { return self.kernels.dots_shorts; })
      .def_prop_ro("dots_bytes", [](const Device& self) { return self.kernels.dots_bytes; })
      .def("self_check", [](const Device& self) { return self_check(self.kernels); })
      .def("matrix_bytes", &Matrix::bytes)
      .def("read_only",
           [](Device& self, Handle bytes) {
             return self.read_only(Held().span<const uint8_t>(bytes));
           })
      .def("multiply_only", &Device::multiply_only);

  bind_weights(module);
  bind_recording(module);
}
