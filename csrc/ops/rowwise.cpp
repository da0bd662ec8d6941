// Ops in which each row of the output comes from one row of the inputs.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace playhead {
namespace {

// `cost` is the work in a row, in floats streamed.
template <class Body>
void record_rows(Recording& to, int cost, Body body) {
  to.append([&device = to.device, cost, body](int rows) { each_row(device, rows, cost, body); });
}

void record_pairwise(Recording& to, decltype(KernelTable::add) kernel, Rows a, Rows b, Rows out) {
  for (Rows value : {a, b, out}) to.expect(value, out.width, "the operands differ in shape");
  record_rows(to, out.width, [=](int row) { kernel(a[row], b[row], out[row], out.width); });
}

}  // namespace

void record_take_rows(Recording& to, Rows x, Rows out) {
  require(to.part == Part::head, "take_rows: belongs to the head");
  require(x.rows >= to.step.max_tokens(), "take_rows: the input cannot hold every token");
  to.expect(out, x.width, "take_rows: the output does not match the input");
  record_rows(to, out.width, [=, &step = to.step](int row) {
    std::copy_n(x[step.row_tokens[row]], x.width, out[row]);
  });
}

void record_add(Recording& to, Rows a, Rows b, Rows out) {
  record_pairwise(to, to.device.kernels.add, a, b, out);
}

void record_gated(Recording& to, Rows gate, Rows up, Rows out) {
  record_pairwise(to, to.device.kernels.silu_gate, gate, up, out);
}

void record_rms_norm(Recording& to, Rows x, const std::string& module, Floats weight, float eps,
                     Rows out) {
  for (Rows value : {x, out}) to.expect(value, x.width, "rms_norm: the operands differ in shape");
  require(!weight.empty() && x.width % weight.size() == 0,
          "rms_norm: the weight does not divide the input");
  const int size = int(weight.size());
  const int site = to.adapters.add_site({module, Site::norm, size, size});
  record_rows(to, x.width, [=, &to](int row) {
    const Patch* patch = to.adapters.patch(to.adapter_slot(row), site);
    const float* gains = patch ? patch->output_scale.data() : weight.data();
    for (int at = 0; at < x.width; at += size) {
      to.device.kernels.rms_norm(x[row] + at, gains, eps, out[row] + at, size);
    }
  });
}

void record_angles(Recording& to, Floats frequencies, float scale, Rows out) {
  require(to.part == Part::body, "angles: belongs to the body");
  const int half = int(frequencies.size());
  to.expect(out, 2 * half, "angles: the output does not match the frequencies");
  record_rows(to, out.width * 16, [=, &step = to.step](int row) {
    for (int i = 0; i < half; i++) {
      const float angle = float(step.token_positions[row]) * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

void record_rope(Recording& to, Rows x, Rows angles, Rows out) {
  const int dim = angles.width;
  for (Rows value : {x, out}) to.expect(value, x.width, "rope: the operands differ in shape");
  to.expect(angles, dim, "rope: the angles cannot hold every token");
  require(dim % 2 == 0 && x.width % dim == 0, "rope: the angles do not divide the input");
  record_rows(to, x.width, [=, kernel = to.device.kernels.rotate](int row) {
    for (int at = 0; at < x.width; at += dim) kernel(x[row] + at, angles[row], out[row] + at, dim);
  });
}

}  // namespace playhead
