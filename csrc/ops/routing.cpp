// Chooses each row's experts, and adds up what they give.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/ops.h"

namespace playhead {
namespace {

constexpr int kMostExperts = 2048;
constexpr float kTaken = -std::numeric_limits<float>::infinity();
constexpr float kBarred = std::numeric_limits<float>::lowest();

struct Routing {
  int groups, kept_groups;
  bool sigmoid, normalises;
  float scale;
  bool softplus;
};

// Marks the `count` largest as taken. Ties go to the lowest index.
void take_largest(std::span<float> values, int count) {
  while (count-- > 0) *std::ranges::max_element(values) = kTaken;
}

float root_of_softplus(float x) {
  return std::sqrt(std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))));
}

void score(const float* logits, const Routing& how, std::span<float> scores) {
  if (how.softplus) {
    std::transform(logits, logits + scores.size(), scores.begin(), root_of_softplus);
    return;
  }
  const bool sigmoid = how.sigmoid;
  const float top = *std::max_element(logits, logits + scores.size());
  float sum = 0;
  for (size_t i = 0; i < scores.size(); i++) {
    sum += scores[i] = sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - top);
  }
  for (size_t i = 0; !sigmoid && i < scores.size(); i++) scores[i] /= sum;
}

void bar_groups(const Routing& how, std::span<float> merits) {
  const size_t size = merits.size() / how.groups;
  float totals[kMostExperts];
  for (int group = 0; group < how.groups; group++) {
    float best = kBarred, second = kBarred;
    for (float merit : merits.subspan(group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    totals[group] = std::max(kBarred, how.sigmoid && size > 1 ? best + second : best);
  }
  take_largest({totals, size_t(how.groups)}, how.kept_groups);
  for (int group = 0; group < how.groups; group++) {
    if (totals[group] != kTaken) std::ranges::fill(merits.subspan(group * size, size), kBarred);
  }
}

void record_route(Recording& to, const Arguments& given) {
  const Rows logits = given.input(0), weights = given.output(0), ids = given.output(1);
  const auto bias = given.get<Floats>("bias"), scales = given.get<Floats>("scales");
  const Routing how{given.get<int>("groups"),   given.get<int>("kept_groups"),
                    given.get<bool>("sigmoid"), given.get<bool>("normalises"),
                    given.get<float>("scale"),  given.get<bool>("softplus")};
  const auto table = given.get<std::optional<Grid<const float>>>("table");
  const int experts = logits.width, chosen = weights.width;
  to.expect(logits, experts, "the logits cannot hold every row");
  to.expect(weights, chosen, "the weights cannot hold every row");
  to.expect(ids, 2 * chosen, "the ids do not match the weights");
  require(experts <= kMostExperts && chosen <= experts && how.kept_groups > 0 &&
              how.kept_groups <= how.groups && experts % how.groups == 0 &&
              (bias.empty() || std::ssize(bias) == experts) &&
              (scales.empty() || std::ssize(scales) == experts),
          "a size is out of range");
  if (table) {
    const auto is_expert = [&](float id) { return id >= 0 && id < float(experts); };
    require(to.part == Part::body && table->rows > 0 && table->width == chosen &&
                std::all_of(table->data, (*table)[table->rows], is_expert),
            "the table does not list experts");
  }
  record_rows(to, 16 * experts, [=, &step = to.step](int row) {
    float scores[kMostExperts], merits[kMostExperts], sum = 0;
    score(logits[row], how, {scores, size_t(experts)});
    for (int i = 0; i < experts; i++) {
      // A NaN still reaches the weights, but cannot upset the choice.
      merits[i] = std::max(kBarred, bias.empty() ? scores[i] : scores[i] + bias[i]);
    }
    if (how.kept_groups < how.groups) bar_groups(how, {merits, size_t(experts)});
    if (table) {
      const float* listed = (*table)[std::min(step.token_id(row), table->rows - 1)];
      for (int use = 0; use < chosen; use++) merits[int(listed[use])] = kTaken;
    } else {
      take_largest({merits, size_t(experts)}, chosen);
    }
    for (int i = 0, use = 0; i < experts; i++) {
      if (merits[i] != kTaken) continue;
      ids[row][use] = float(i % kIdBase);
      ids[row][chosen + use] = float(i / kIdBase);
      sum += scores[i];
      weights[row][use++] = scales.empty() ? scores[i] : scores[i] * scales[i];
    }
    const float factor = how.normalises ? how.scale / (sum + 1e-20f) : how.scale;
    for (int use = 0; use < chosen; use++) weights[row][use] *= factor;
  });
}

void record_combine(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), weights = given.input(1), out = given.output(0);
  to.expect(weights, weights.width, "the weights cannot hold every row");
  to.expect(out, out.width, "the output cannot hold every row");
  to.expect(x, weights.width * out.width, "the input does not match the weights");
  record_rows(to, x.width, [=](int row) {
    float* __restrict sums = out[row];
    std::fill_n(sums, out.width, 0.f);
    for (int use = 0; use < weights.width; use++) {
      const float *part = x[row] + use * out.width, weight = weights[row][use];
      for (int i = 0; i < out.width; i++) sums[i] += weight * part[i];
    }
  });
}

const Registration kRoute("route", record_route);
const Registration kCombine("combine", record_combine);

}  // namespace
}  // namespace playhead
