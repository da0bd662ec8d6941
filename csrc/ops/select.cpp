// The indexer. It scores every key that a token sees, and lists the best in order of position.
#include <array>
#include <bit>

#include "ops/key_cache.h"
#include "ops/ops.h"

namespace playhead {
namespace {

constexpr int kTaskKeys = 128 * kTileRows;

// Tokens are taken in waves whose scores fit in this many floats, or in the context if that is
// more.
constexpr int kWaveFloats = 1 << 20;

// Unsigned numbers in the order of the scores. The two zeros are one.
uint32_t rank_of(float score) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.f);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 1u << 31);
}

// The rank of the last score that is kept, and how many with just that rank are.
struct Threshold {
  uint32_t rank;
  int ties;
};

// Finds the rank by a few bits at a time, from the top.
Threshold find_threshold(std::span<const float> scores, int wanted) {
  constexpr int kBits = 11, kDigits = 1 << kBits;
  uint32_t found = 0, known = 0;
  for (const int shift : {32 - kBits, 32 - 2 * kBits, 0}) {
    std::array<int, kDigits> counts{};
    for (const float score : scores) {
      const uint32_t rank = rank_of(score);
      if ((rank & known) == found) counts[rank >> shift & (kDigits - 1)]++;
    }
    uint32_t digit = kDigits - 1;
    for (; counts[digit] < wanted; digit--) wanted -= counts[digit];
    found |= digit << shift;
    known |= uint32_t(kDigits - 1) << shift;
  }
  return {found, wanted};
}

void list_best(std::span<const float> scores, int wanted, float* out) {
  auto [threshold, ties] = find_threshold(scores, wanted);
  for (int index = 0, kept = 0; kept < wanted; index++) {
    const uint32_t rank = rank_of(scores[index]);
    write_int(out, kept, index);
    kept += rank == threshold ? ties-- > 0 : rank > threshold;
  }
}

class Select {
 public:
  Select(Recording& to, const Arguments& given)
      : device_(to.device),
        step_(to.step),
        as_first_draft_(given.get<bool>("as_first_draft")),
        q_(given.input(0)),
        weights_(given.input(1)),
        out_(given.output(0)),
        keys_(to, given, "keys"),
        count_(out_.width / (keys_.shards > 1 ? 4 : 2)),
        stride_(round_up(weights_.width, kMaxLanes)),
        wave_floats_(std::max(kWaveFloats, to.step.context())),
        arranged_(to.device.pool.threads()) {
    for (Rows value : {q_, weights_, out_}) to.expect(value, value.width, "a value is misshapen");
    require(q_.width == int64_t{weights_.width} * keys_.width, "the queries do not match the keys");
    require(count_ > 0, "it must select some keys");
    wave_.reserve(to.step.max_tokens());
  }

  // The queries, their weights, and a tile of keys.
  size_t scratch_floats() const {
    return size_t(keys_.width + 1) * stride_ + kTileRows * (keys_.width + kMaxLanes);
  }
  size_t shared_floats() const { return wave_floats_; }

  void operator()(int tokens) {
    std::ranges::fill(arranged_, -1);
    int floats = 0, tasks = 0;
    for (int token = 0; token < tokens; token++) {
      const int seen = as_first_draft_ && step_.earlier_drafts(token) ? 0 : keys_.keys_seen(token);
      const int scored = seen > count_ ? keys_.held_before(seen) : 0;
      if (!scored) {
        if (keys_.shards > 1) {
          list_candidates({}, out_[token]);
        } else {
          for (int i = 0; i < seen; i++) write_int(out_[token], i, i);
        }
        continue;
      }
      if (floats + scored > wave_floats_) {
        run_wave(tasks);
        floats = tasks = 0;
      }
      wave_.push_back({token, tasks, {device_.shared.data() + floats, size_t(scored)}});
      floats += scored;
      tasks += ceil_div(scored, kTaskKeys);
    }
    if (tasks) run_wave(tasks);
  }

 private:
  struct Item {
    int token, first_task;
    std::span<float> scores;
  };

  void run_wave(int tasks) {
    device_.pool.run(tasks, [&](int task, int thread) {
      const Item& item = std::ranges::upper_bound(wave_, task, {}, &Item::first_task)[-1];
      score(item, (task - item.first_task) * kTaskKeys, thread);
    });
    device_.pool.run(int(wave_.size()), [&](int task, int) {
      const Item& item = wave_[task];
      if (keys_.shards > 1) return list_candidates(item.scores, out_[item.token]);
      list_best(item.scores, count_, out_[item.token]);
    });
    wave_.clear();
  }

  // Lists the best of a shard's keys, and then their merits.
  void list_candidates(std::span<const float> scores, float* out) const {
    const int kept = std::min(count_, int(scores.size()));
    if (kept) list_best(scores, kept, out);
    for (int place = 0; place < count_; place++) {
      const int nth = place < kept ? read_int(out, place) : -1;
      write_int(out, place, nth < 0 ? 0 : keys_.nth_held(nth));
      write_int(out, count_ + place, nth < 0 ? kNoMerit : int32_t(rank_of(scores[nth]) ^ 1u << 31));
    }
  }

  void score(const Item& item, int first, int thread) {
    const int heads = weights_.width, dim = keys_.width;
    float *columns = device_.scratch(thread), *weights = columns + dim * stride_;
    if (std::exchange(arranged_[thread], item.token) != item.token) {
      heads_to_columns(q_[item.token], heads, dim, 1, columns, stride_);
      if (keys_.is_paired) device_.kernels.pair_rows(columns, dim, stride_);
      heads_to_columns(weights_[item.token], heads, 1, 1, weights, stride_);
    }
    const void* listed[kTaskKeys];
    const int count = std::min(kTaskKeys, int(item.scores.size()) - first);
    for (int i = 0; i < count; i++) listed[i] = keys_.key(item.token, keys_.nth_held(first + i));
    device_.kernels.score_index({columns, heads, dim, stride_, keys_.is_paired}, weights,
                                {listed, count, keys_.dtype, keys_.item_bytes}, &item.scores[first],
                                weights + stride_);
  }

  Device& device_;
  const StepBuffers& step_;
  bool as_first_draft_;
  Rows q_, weights_, out_;
  KeyCache keys_;
  int count_, stride_, wave_floats_;
  std::vector<Item> wave_;
  std::vector<int> arranged_;  // For each thread, the token whose queries its scratch holds.
};

void record_select(Recording& to, const Arguments& given) {
  Select select(to, given);
  const size_t scratch = select.scratch_floats(), shared = select.shared_floats();
  to.append(std::move(select), scratch, shared);
}

const Registration kSelect("select", record_select);

}  // namespace
}  // namespace playhead
