// Ops in which each row of the output comes from one row of the inputs.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace playhead {
namespace {

void record_pairwise(Recording& to, decltype(KernelTable::add) kernel, Rows a, Rows b, Rows out) {
  for (Rows value : {a, b, out}) to.expect(value, out.width, "the operands differ in shape");
  record_rows(to, out.width, [=](int row) { kernel(a[row], b[row], out[row], out.width); });
}

}  // namespace

void record_supply(Recording& to, Rows x, Rows out) {
  require(to.part == Part::body, "supply: belongs to the body");
  for (Rows value : {x, out}) to.expect(value, to.step.supplied.width, "supply: the shapes differ");
  record_rows(to, out.width, [=, &step = to.step](int token) {
    const int supply = step.token_supplies[token];
    std::copy_n(supply ? step.supplied[supply - 1] : x[token], out.width, out[token]);
  });
}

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

void record_gated(Recording& to, Rows gate, Rows up, bool gelu, Rows out) {
  const KernelTable& kernels = to.device.kernels;
  record_pairwise(to, gelu ? kernels.gelu_gate : kernels.silu_gate, gate, up, out);
}

void record_scale(Recording& to, Rows x, float factor, Rows out) {
  for (Rows value : {x, out}) to.expect(value, x.width, "scale: the operands differ in shape");
  record_rows(to, x.width, [=](int row) {
    std::transform(x[row], x[row + 1], out[row], [=](float value) { return value * factor; });
  });
}

void record_split(Recording& to, Rows x, int heads, const std::vector<Rows>& outs) {
  int width = 0;
  for (Rows out : outs) {
    to.expect(out, out.width, "split: an output cannot hold every row");
    require(heads > 0 && out.width % heads == 0, "split: the heads do not divide an output");
    width += out.width;
  }
  to.expect(x, width, "split: the outputs do not add up to the input");
  record_rows(to, x.width, [=](int row) {
    const float* from = x[row];
    for (int head = 0; head < heads; head++) {
      for (Rows out : outs) {
        std::copy_n(from, out.width / heads, out[row] + head * (out.width / heads));
        from += out.width / heads;
      }
    }
  });
}

void record_join(Recording& to, Rows a, Rows b, Rows out) {
  for (Rows value : {a, b}) to.expect(value, value.width, "join: an input cannot hold every row");
  to.expect(out, a.width + b.width, "join: the inputs do not add up to the output");
  record_rows(to, out.width, [=](int row) {
    std::copy_n(b[row], b.width, std::copy_n(a[row], a.width, out[row]));
  });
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

void record_angles(Recording& to, Rows frequencies, float scale, Rows out) {
  require(to.part == Part::body, "angles: belongs to the body");
  require(frequencies.rows == 1 || frequencies.rows == 2, "angles: takes one or two sets");
  const int half = frequencies.width;
  to.expect(out, 2 * half, "angles: the output does not match the frequencies");
  record_rows(to, out.width * 16, [=, &step = to.step](int row) {
    const bool is_long = frequencies.rows == 2 && step.long_rope[step.token_seats[row]];
    const float* chosen = frequencies[is_long];
    for (int i = 0; i < half; i++) {
      const float angle = float(step.token_positions[row]) * chosen[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

void record_rope(Recording& to, Rows x, Rows angles, int head_dim, bool interleaved, Rows out) {
  const int dim = angles.width;
  for (Rows value : {x, out}) to.expect(value, x.width, "rope: the operands differ in shape");
  to.expect(angles, dim, "rope: the angles cannot hold every token");
  require(dim % 2 == 0 && dim <= head_dim && x.width % head_dim == 0,
          "rope: the angles do not fit the heads");
  record_rows(to, x.width, [=, kernel = to.device.kernels.rotate](int row) {
    for (int at = 0; at < x.width; at += head_dim) {
      const float* from = x[row] + at;
      float* turned = out[row] + at;
      for (int i = 0; interleaved && i < dim; i++) turned[i % 2 * (dim / 2) + i / 2] = from[i];
      kernel(interleaved ? turned : from, angles[row], turned, dim);
      std::copy(from + dim, from + head_dim, turned + dim);
    }
  });
}

}  // namespace playhead
