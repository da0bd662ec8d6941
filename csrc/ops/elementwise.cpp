// Runs a short list of steps over rows, a piece of a row at a time.
#include "ops/ops.h"

namespace playhead {
namespace {

constexpr int kMostSteps = 32;
// The steps' results for a piece share this many floats, 24 KiB, and so stay in the L1 cache.
constexpr int kRoomFloats = 6144;

struct Step {
  enum { load, position, constant, arithmetic } kind;
  Grid<const float> source{};  // A weight has one row, which serves every token.
  bool is_weight = false;
  Arithmetic how{};  // A constant's value is `low`.
  int a = 0, b = 0;
  std::vector<float> filled{};  // A constant, as long as a piece.
};

Arithmetic::Kind arithmetic_kind(const std::string& name) {
  static const std::map<std::string, Arithmetic::Kind> kinds{
      {"add", Arithmetic::add},
      {"multiply", Arithmetic::multiply},
      {"clamp", Arithmetic::clamp},
      {"sigmoid", Arithmetic::sigmoid},
      {"silu", Arithmetic::silu},
      {"gelu", Arithmetic::gelu},
      {"tanh", Arithmetic::tanh},
      {"exp", Arithmetic::exp},
      {"softplus", Arithmetic::softplus},
      {"sqrt", Arithmetic::sqrt},
      {"log", Arithmetic::log},
      {"floor", Arithmetic::floor},
      {"exact_gelu", Arithmetic::exact_gelu}};
  require(kinds.contains(name), "a step is unknown");
  return kinds.at(name);
}

// `fields` are those of ElementwiseStep, in graph/ops/elementwise.py.
Step read_step(const Recording& to, const Arguments& given, const Argument::List& fields,
               int earlier) {
  require(fields.size() == 5, "a step has five fields");
  const auto name = fields[0].as<std::string>();
  const int a = fields[1].as<int>(), b = fields[2].as<int>();
  const float low = fields[3].as<float>(), high = fields[4].as<float>();
  if (name == "input") {
    const Rows x = given.input(a);
    to.expect(x, x.width, "an input cannot hold every row");
    return {Step::load, {x.data, x.rows, x.width}};
  }
  if (name == "weight") {
    const auto weights = given.get<std::vector<Floats>>("weights");
    require(size_t(a) < weights.size() && !weights[a].empty(), "a weight is missing");
    return {Step::load, {weights[a].data(), 1, int(weights[a].size())}, true};
  }
  if (name == "position") {
    require(to.part == Part::body, "the position belongs to the body");
    return {Step::position};
  }
  if (name == "constant") return {.kind = Step::constant, .how = {{}, low, 0}};
  require(a >= 0 && a < earlier && b >= 0 && b < earlier, "a step reads a later one");
  return {.kind = Step::arithmetic, .how = {arithmetic_kind(name), low, high}, .a = a, .b = b};
}

// Columns [first, first + count) of a row in which each of `numbers` fills `run` columns.
const float* spread(const float* numbers, int run, int first, int count, float* room) {
  if (run == 1) return numbers + first;
  for (int done = 0; done < count;) {
    const int same = std::min(count - done, run - (first + done) % run);
    std::fill_n(room + done, same, numbers[(first + done) / run]);
    done += same;
  }
  return room;
}

void run_piece(const Recording& of, const std::vector<Step>& steps, Rows out, int row, int first,
               int piece) {
  alignas(64) float rooms[kRoomFloats];
  const float* results[kMostSteps];
  const int count = std::min(piece, out.width - first), last = int(steps.size()) - 1;
  for (int i = 0; i <= last; i++) {
    const Step& step = steps[i];
    float* room = i == last ? out[row] + first : rooms + i * piece;
    results[i] = room;
    switch (step.kind) {
      case Step::load:
        results[i] = spread(step.source[step.is_weight ? 0 : row], out.width / step.source.width,
                            first, count, room);
        break;
      case Step::position:
        std::fill_n(room, count, float(of.step.token_positions[row]));
        break;
      case Step::constant:
        results[i] = step.filled.data();
        break;
      case Step::arithmetic:
        of.device.kernels.elementwise(step.how, results[step.a], results[step.b], room, count);
        break;
    }
    if (i == last && results[i] != room) std::copy_n(results[i], count, room);
  }
}

void record_elementwise(Recording& to, const Arguments& given) {
  const Rows out = given.output(0);
  to.expect(out, out.width, "the output cannot hold every row");
  std::vector<Step> steps;
  for (const Argument& fields : given.get<Argument::List>("steps")) {
    const Step step = read_step(to, given, fields.as<Argument::List>(), int(steps.size()));
    require(step.kind != Step::load || out.width % step.source.width == 0,
            "an operand's width does not divide the output's");
    steps.push_back(step);
  }
  require(!steps.empty() && steps.size() <= kMostSteps, "it has no steps, or too many");

  // Tasks are cut within rows too, since one row of logits is worth several threads.
  const int piece = kRoomFloats / int(steps.size()) / kMaxLanes * kMaxLanes;
  for (Step& step : steps) {
    if (step.kind == Step::constant) step.filled.assign(piece, step.how.low);
  }
  const int pieces = ceil_div(out.width, piece);
  const int cost = std::min(out.width, piece) * ceil_div(int(steps.size()), 3);
  to.append([=, &to](int rows) {
    each_row(to.device, rows * pieces, cost, [&](int task) {
      run_piece(to, steps, out, task / pieces, task % pieces * piece, piece);
    });
  });
}

const Registration kElementwise("elementwise", record_elementwise);

}  // namespace
}  // namespace playhead
