// Ops in which each row of the output comes from one row of the inputs.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace playhead {
namespace {

template <class Kernel>
void record_pairwise(Recording& to, Kernel kernel, const Arguments& given) {
  const Rows a = given.input(0), b = given.input(1), out = given.output(0);
  for (Rows value : {a, b, out}) to.expect(value, out.width, "the operands differ in shape");
  record_rows(to, out.width, [=](int row) { kernel(a[row], b[row], out[row], out.width); });
}

void record_input_embeddings(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  require(to.part == Part::body, "it belongs to the body");
  for (Rows value : {x, out}) to.expect(value, to.step.supplied.width, "the shapes differ");
  record_rows(to, out.width, [=, &step = to.step](int token) {
    const int row = step.token_supplies[token];
    std::copy_n(row ? step.supplied[row - 1] : x[token], out.width, out[token]);
  });
}

void record_take_rows(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  require(to.part == Part::head, "it belongs to the head");
  require(x.rows >= to.step.max_tokens(), "the input cannot hold every token");
  to.expect(out, x.width, "the output does not match the input");
  record_rows(to, out.width, [=, &step = to.step](int row) {
    std::copy_n(x[step.row_tokens[row]], x.width, out[row]);
  });
}

void record_add(Recording& to, const Arguments& given) {
  record_pairwise(to, to.device.kernels.add, given);
}

void record_gated(Recording& to, const Arguments& given) {
  const KernelTable& kernels = to.device.kernels;
  const auto activate = given.get<bool>("gelu") ? kernels.gelu_gate : kernels.silu_gate;
  const auto limit = given.get<float>("limit");
  const auto kernel = [=](const float* gate, const float* up, float* out, int count) {
    activate(gate, up, limit, out, count);
  };
  record_pairwise(to, kernel, given);
}

void record_split(Recording& to, const Arguments& given) {
  const Rows x = given.input(0);
  const std::vector<Rows> outs = given.outputs;
  const auto heads = given.get<int>("heads");
  int width = 0;
  for (Rows out : outs) {
    to.expect(out, out.width, "an output cannot hold every row");
    require(heads > 0 && out.width % heads == 0, "the heads do not divide an output");
    width += out.width;
  }
  to.expect(x, width, "the outputs do not add up to the input");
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

void record_join(Recording& to, const Arguments& given) {
  const Rows out = given.output(0);
  int width = 0;
  for (Rows part : given.inputs) {
    to.expect(part, part.width, "an input cannot hold every row");
    width += part.width;
  }
  to.expect(out, width, "the inputs do not add up to the output");
  record_rows(to, out.width, [out, parts = given.inputs](int row) {
    float* next = out[row];
    for (Rows part : parts) next = std::copy_n(part[row], part.width, next);
  });
}

void record_rms_norm(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  const auto module = given.get<std::string>("module");
  const auto weight = given.get<Floats>("weight");
  const auto eps = given.get<float>("eps");
  for (Rows value : {x, out}) to.expect(value, x.width, "the operands differ in shape");
  require(!weight.empty() && x.width % weight.size() == 0, "the weight does not divide the input");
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

void record_angles(Recording& to, const Arguments& given) {
  const Rows frequencies = given.get<Rows>("frequencies"), out = given.output(0);
  const auto scale = given.get<float>("scale");
  require(to.part == Part::body, "it belongs to the body");
  const auto shift = given.get<int>("shift");
  require(frequencies.rows == 1 || frequencies.rows == 2, "takes one or two sets");
  const int half = frequencies.width;
  const auto axes = given.get<std::vector<int>>("axes");
  require(axes.empty() || int(axes.size()) == half, "each frequency has an axis, or none has");
  for (int axis : axes) require(axis >= 0 && axis < to.step.rope_offsets.width, "no such axis");
  to.expect(out, 2 * half, "the output does not match the frequencies");
  record_rows(to, out.width * 16, [=, &step = to.step](int row) {
    const bool is_long = frequencies.rows == 2 && step.long_rope[step.token_seats[row]];
    const float* chosen = frequencies[is_long];
    for (int i = 0; i < half; i++) {
      const int64_t offset = axes.empty() ? 0 : step.rope_offsets[row][axes[i]];
      const float angle = float(step.token_positions[row] + shift + offset) * chosen[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

// Rotates the neighbouring pairs among the last `dim` places of a head.
void rotate_end(const float* x, const float* cos_sin, float* out, int head_dim, int dim) {
  std::copy_n(x, head_dim - dim, out);
  for (int i = 0, at = head_dim - dim; i < dim / 2; i++, at += 2) {
    const float cos = cos_sin[i], sin = cos_sin[dim / 2 + i], a = x[at], b = x[at + 1];
    out[at] = a * cos - b * sin;
    out[at + 1] = b * cos + a * sin;
  }
}

void record_rope(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), angles = given.input(1), out = given.output(0);
  const auto head_dim = given.get<int>("head_dim");
  const auto interleaved = given.get<bool>("interleaved"), at_end = given.get<bool>("at_end");
  const int dim = angles.width;
  for (Rows value : {x, out}) to.expect(value, x.width, "the operands differ in shape");
  to.expect(angles, dim, "the angles cannot hold every token");
  require(dim % 2 == 0 && dim <= head_dim && x.width % head_dim == 0,
          "the angles do not fit the heads");
  record_rows(to, x.width, [=, kernel = to.device.kernels.rotate](int row) {
    for (int at = 0; at < x.width; at += head_dim) {
      const float* from = x[row] + at;
      float* rotated = out[row] + at;
      if (at_end) {
        rotate_end(from, angles[row], rotated, head_dim, dim);
        continue;
      }
      for (int i = 0; interleaved && i < dim; i++) rotated[i % 2 * (dim / 2) + i / 2] = from[i];
      kernel(interleaved ? rotated : from, angles[row], rotated, dim);
      std::copy(from + dim, from + head_dim, rotated + dim);
    }
  });
}

const Registration kInputEmbeddings("input_embeddings", record_input_embeddings);
const Registration kTakeRows("take_rows", record_take_rows);
const Registration kAdd("add", record_add);
const Registration kGated("gated", record_gated);
const Registration kSplit("split", record_split);
const Registration kJoin("join", record_join);
const Registration kRmsNorm("rms_norm", record_rms_norm);
const Registration kAngles("angles", record_angles);
const Registration kRope("rope", record_rope);

}  // namespace
}  // namespace playhead
