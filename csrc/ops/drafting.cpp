// The ops of trained drafters. graph/ops/drafting.py has their maths.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/noise.h"
#include "ops/ops.h"

namespace playhead {
namespace {

constexpr int kMostCandidates = 64;
constexpr float kLowest = -std::numeric_limits<float>::infinity();

void record_shift(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  const int by = given.get<int16_t>("by");
  require(to.part == Part::body, "it belongs to the body");
  for (Rows value : {x, out}) to.expect(value, x.width, "a value is misshapen");
  record_rows(to, x.width, [=, &step = to.step](int token) {
    const int source = token - by;
    if (source >= 0 && source < step.tokens() &&
        step.token_seats[source] == step.token_seats[token]) {
      std::copy_n(x[source], x.width, out[token]);
    } else {
      std::fill_n(out[token], x.width, 0.f);
    }
  });
}

void record_widen_logits(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  const auto columns = given.get<Floats>("columns");
  const auto absent = given.get<float>("absent");
  to.expect(x, x.width, "the logits are misshapen");
  to.expect(out, int(columns.size()), "the output does not match the columns");
  std::vector<std::pair<int, int>> moves;  // From a column to an id.
  for (int id = 0; id < out.width; id++) {
    require(columns[id] < x.width, "a column is out of range");
    if (columns[id] >= 0) moves.emplace_back(int(columns[id]), id);
  }
  record_rows(to, out.width, [=](int row) {
    std::fill_n(out[row], out.width, absent);
    for (const auto& [column, id] : moves) out[row][id] = x[row][column];
  });
}

struct Candidate {
  float score;
  int id;
};

// Fills `best` with the largest logits, falling, and of equal ones the lowest ids.
void list_candidates(const float* logits, int vocab, std::span<Candidate> best) {
  constexpr int kRun = 64;  // Most runs have no candidate, which one pass of vectors shows.
  std::ranges::fill(best, Candidate{kLowest, 0});
  for (int first = 0; first < vocab; first += kRun) {
    const int end = std::min(vocab, first + kRun);
    const float least = best.back().score;
    int above = 0;
    for (int id = first; id < end; id++) above += logits[id] > least;
    for (int id = first; above && id < end; id++) {
      if (!(logits[id] > best.back().score)) continue;
      size_t at = best.size() - 1;
      for (; at > 0 && logits[id] > best[at - 1].score; at--) best[at] = best[at - 1];
      best[at] = {logits[id], id};
    }
  }
}

class ChoosePath {
 public:
  ChoosePath(Recording& to, const Arguments& given)
      : to_(to),
        logits_(given.input(0)),
        hidden_(given.input(1)),
        predecessors_(given.get<Module>("predecessors").weight),
        successors_(given.get<Module>("successors").weight),
        vocab_(predecessors_.packed.outputs),
        rank_(hidden_.width),
        count_(given.get<int>("candidates")) {
    require(to.part == Part::head, "it belongs to the head");
    require(count_ > 0 && count_ <= kMostCandidates, "the candidates are out of range");
    require(vocab_ <= logits_.width, "the logits are fewer than a codebook's rows");
    for (Rows value : {logits_, hidden_}) to.expect(value, value.width, "a value is misshapen");
    for (const Matrix* each : {&predecessors_, &successors_}) {
      require(each->device == &to.device && each->packed.outputs == vocab_ &&
                  each->packed.inputs == rank_,
              "a codebook is misshapen");
    }
    candidates_.resize(size_t(to.max_rows()) * count_);
    weighted_.resize(candidates_.size() * rank_);
  }

  size_t scratch_floats() const { return round_up(rank_, kMaxLanes); }

  // All that does not depend on the token before is done first, for every row at once.
  void operator()(int rows) {
    Device& device = to_.device;
    device.pool.run(rows, [&](int row, int thread) { prepare(row, device.scratch(thread)); });
    device.pool.run(rows, [&](int first, int thread) {
      if (first > 0 && seat_of(first - 1) == seat_of(first)) return;
      for (int row = first; row < rows && seat_of(row) == seat_of(first); row++) {
        draw(row, device.scratch(thread));
      }
    });
  }

 private:
  int seat_of(int row) const { return to_.step.token_seats[to_.step.row_tokens[row]]; }
  std::span<Candidate> candidates(int row) {
    return {&candidates_[size_t(row) * count_], size_t(count_)};
  }
  float* weighted(int row, int i) { return &weighted_[(size_t(row) * count_ + i) * rank_]; }

  void prepare(int row, float* code) {
    const int vocab = std::min(vocab_, to_.adapters.vocabs()[to_.adapter_slot(row)]);
    list_candidates(logits_[row], vocab, candidates(row));
    for (int i = 0; i < count_; i++) {
      to_.device.kernels.unpack_row(successors_.packed, candidates(row)[i].id, code);
      to_.device.kernels.multiply(code, hidden_[row], weighted(row, i), rank_);
    }
  }

  void draw(int row, float* code) {
    const StepBuffers& step = to_.step;
    const int token = step.row_tokens[row], seat = seat_of(row);
    const int position = step.token_positions[token];
    const int before = std::clamp(step.token_id(token), 0, vocab_ - 1);
    to_.device.kernels.unpack_row(predecessors_.packed, before, code);

    const std::span<Candidate> own = candidates(row);
    const float temperature = step.temperature[seat];
    const uint64_t key = noise_key(step.seed[seat], position);
    int chosen = 0;
    float best = kLowest, top = kLowest, total = 0;
    for (int i = 0; i < count_; i++) {
      for (int r = 0; r < rank_; r++) own[i].score += code[r] * weighted(row, i)[r];
      float raced = own[i].score;
      if (temperature > 0) raced -= temperature * std::log(noise_of(key, own[i].id));
      if (raced > best) {
        best = raced;
        chosen = i;
      }
      top = std::max(top, own[i].score);
    }
    for (const Candidate& each : own) total += std::exp(each.score - top);
    step.sampled_ids[row] = step.history[seat][position + 1] = own[chosen].id;
    step.sampled_logprobs[row] = own[chosen].score - top - std::log(total);
  }

  Recording& to_;
  Rows logits_, hidden_;
  const Matrix &predecessors_, &successors_;
  int vocab_, rank_, count_;
  std::vector<Candidate> candidates_;
  std::vector<float> weighted_;  // For each candidate of each row, its code times the row's h.
};

void record_choose_path(Recording& to, const Arguments& given) {
  ChoosePath choose(to, given);
  const size_t scratch = choose.scratch_floats();
  to.append(std::move(choose), scratch);
}

const Registration kShift("shift", record_shift);
const Registration kWidenLogits("widen_logits", record_widen_logits);
const Registration kChoosePath("choose_path", record_choose_path);

}  // namespace
}  // namespace playhead
