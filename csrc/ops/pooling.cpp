// The ops of embedding and reranking models. graph/ops/pooling.py defines them.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace playhead {
namespace {

void record_add_places(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  const Rows positions = given.get<Rows>("positions"), types = given.get<Rows>("types");
  const auto shift = given.get<int>("shift");
  require(to.part == Part::body, "it belongs to the body");
  for (Rows value : {x, out}) to.expect(value, positions.width, "the operands differ in shape");
  require(types.width == x.width && types.rows > 0, "the types do not match the input");
  require(shift >= 0 && to.step.context() <= positions.rows - shift, "the context is too long");
  record_rows(to, 2 * x.width, [=, &step = to.step, add = to.device.kernels.add](int token) {
    const int position = step.token_positions[token];
    const int second = step.second_text[step.token_seats[token]];
    add(x[token], types[types.rows > 1 && second && position >= second], out[token], x.width);
    add(out[token], positions[position + shift], out[token], x.width);
  });
}

enum class Mode { first, max, mean, sqrt_mean, weighted_mean };

// Pools the positions from `first` to `last`. `text` is the row of position 0.
void pool(Mode mode, const float* text, int first, int last, int width, float* out) {
  if (mode == Mode::first) last = first;
  float weights = 0;
  std::fill_n(out, width, mode == Mode::max ? -INFINITY : 0);
  for (int position = first; position <= last; position++) {
    const float* x = text + size_t(position) * width;
    const float weight = mode == Mode::weighted_mean ? float(position + 1) : 1;
    weights += weight;
    if (mode == Mode::max) {  // A NaN stays one.
      for (int i = 0; i < width; i++) out[i] = x[i] > out[i] || x[i] != x[i] ? x[i] : out[i];
    } else {
      for (int i = 0; i < width; i++) out[i] += weight * x[i];
    }
  }
  if (mode == Mode::max) return;
  const float divisor = mode == Mode::sqrt_mean ? std::sqrt(weights) : weights;
  for (int i = 0; i < width; i++) out[i] /= divisor;
}

void record_pool_rows(Recording& to, const Arguments& given) {
  static const std::map<std::string, Mode> modes{{"first", Mode::first},
                                                 {"max", Mode::max},
                                                 {"mean", Mode::mean},
                                                 {"sqrt_mean", Mode::sqrt_mean},
                                                 {"weighted_mean", Mode::weighted_mean}};
  const Rows x = given.input(0), out = given.output(0);
  const auto found = modes.find(given.get<std::string>("mode"));
  require(found != modes.end(), "the mode is unknown");
  require(to.part == Part::head, "it belongs to the head");
  require(x.rows >= to.step.max_tokens(), "the input cannot hold every token");
  to.expect(out, x.width, "the output does not match the input");
  to.add_check([&step = to.step] {
    for (const int token : step.row_tokens.first(step.rows())) {
      require(step.token_positions[token] <= token, "step: a pooled text is not whole");
    }
  });
  record_rows(to, 32 * x.width, [=, mode = found->second, &step = to.step](int row) {
    const int token = step.row_tokens[row], last = step.token_positions[token];
    const int first = std::clamp(step.pool_from[step.token_seats[token]], 0, last);
    pool(mode, x[token - last], first, last, x.width, out[row]);
  });
}

void record_emit(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), vectors = to.step.vectors;
  require(to.part == Part::head, "it belongs to the head");
  for (Rows value : {x, vectors}) to.expect(value, x.width, "the step has no room for the vectors");
  record_rows(to, x.width, [=](int row) { std::copy_n(x[row], x.width, vectors[row]); });
}

const Registration kAddPlaces("add_places", record_add_places);
const Registration kPoolRows("pool_rows", record_pool_rows);
const Registration kEmit("emit", record_emit);

}  // namespace
}  // namespace playhead
