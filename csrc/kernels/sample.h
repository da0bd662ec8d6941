// From one row of logits to a token. Nothing is sorted: top-k and top-p find their cut by
// bisection.
#pragma once

#include "kernels/math.h"

namespace playhead::PLAYHEAD_ISA {

// A row of floats padded to whole vectors.
struct Scores {
  float* data;
  int size;
};

inline float largest(Scores row) {
  Vec tops = splat(-kInfinity);
  for (int i = 0; i < row.size; i += kLanes) tops = max(load(row.data + i), tops);
  return max_lane(tops);
}

// The lowest id with the largest score.
inline int best_id(Scores row) {
  Vec tops = splat(-kInfinity);
  Ints ids{};
  for (int i = 0; i < row.size; i += kLanes) {
    const Vec v = load(row.data + i);
    ids = v > tops ? lane_numbers() + i : ids;
    tops = max(v, tops);
  }
  int best = 0;
  for (int i = 1; i < kLanes; i++) {
    if (tops[i] > tops[best] || (tops[i] == tops[best] && ids[i] < ids[best])) best = i;
  }
  return ids[best];
}

inline float log_sum_exp(Scores row) {
  const float top = largest(row);
  Vec sums{};
  for (int i = 0; i < row.size; i += kLanes) sums += exp(load(row.data + i) - top);
  return top + __builtin_logf(sum_lanes(sums));
}

inline void list_top(const SampleRow& row, const float* logits, float normaliser) {
  float* tops = row.top_logprobs;
  int held = 0;
  for (int id = 0; id < row.vocab; id++) {
    const float logit = logits[id];
    if (held == row.top_count && !(logit > tops[held - 1])) continue;
    int at = held < row.top_count ? held++ : held - 1;
    for (; at > 0 && logit > tops[at - 1]; at--) {
      tops[at] = tops[at - 1];
      row.top_ids[at] = row.top_ids[at - 1];
    }
    tops[at] = logit;
    row.top_ids[at] = id;
  }
  for (int i = 0; i < held; i++) tops[i] -= normaliser;
}

// Ties go to the lower id, as among the top logprobs.
inline int rank_of(int token, Scores row) {
  const Vec own = splat(row.data[token]);
  Ints ahead{};
  for (int i = 0; i < row.size; i += kLanes) {
    const Vec v = load(row.data + i);
    ahead -= (v > own) | ((v == own) & (lane_numbers() + i < token));  // True is -1.
  }
  int rank = 1;
  for (int i = 0; i < kLanes; i++) rank += ahead[i];
  return rank;
}

// Writes the logprobs that the row asks for, and returns the token's.
inline Sampled report(const SampleRow& row, int token, const float* logits, float normaliser) {
  if (row.top_count > 0) list_top(row, logits, normaliser);
  for (int i = 0; i < row.listed_count; i++) {
    row.listed_logprobs[i] = logits[row.listed_ids[i]] - normaliser;
  }
  return {token, logits[token] - normaliser};
}

// `seen` is scratch: per id, 1 for having appeared plus 1 for each time it was generated.
inline void penalise(const SampleRow& row, float* logits, float* seen) {
  const auto each_token = [&](auto body) {
    for (int i = 0; i < row.length; i++) {
      if (uint32_t(row.history[i]) < uint32_t(row.vocab)) body(i, row.history[i]);
    }
  };
  each_token([&](int, int id) { seen[id] = 1; });
  each_token([&](int i, int id) { seen[id] += i >= row.prompt_length; });
  each_token([&](int, int id) {
    if (seen[id] == 0) return;
    float& logit = logits[id];
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    if (seen[id] > 1) logit -= row.frequency_penalty * (seen[id] - 1) + row.presence_penalty;
    seen[id] = 0;
  });
}

inline void apply_mask(const int32_t* mask, Scores scores) {
  static_assert(32 % kLanes == 0);
  for (int i = 0; i < scores.size; i += kLanes) {
    const Ints allowed = (Ints{} + mask[i / 32]) >> (lane_numbers() + i % 32) & 1;
    store(scores.data + i, allowed != 0 ? load(scores.data + i) : splat(-kInfinity));
  }
}

// The highest cut at which the scores at or above it still weigh `goal`.
template <class Weigh>
float highest_cut(Scores row, float low, float high, float goal, Weigh weigh) {
  // Flipping a negative float's low bits makes floats order as integers do, and undoes itself.
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  const auto to_float = [&](int64_t rank) {
    const int32_t bits = flip(int32_t(rank));
    return read<float>(&bits);
  };
  int64_t enough = flip(read<int32_t>(&low)), limit = flip(read<int32_t>(&high));
  while (enough < limit) {
    const int64_t middle = enough + (limit - enough + 1) / 2;
    const Vec cut = splat(to_float(middle));
    Vec sums{};
    for (int i = 0; i < row.size; i += kLanes) {
      const Vec v = load(row.data + i);
      sums += v >= cut ? weigh(v) : Vec{};
    }
    sum_lanes(sums) >= goal ? enough = middle : limit = middle - 1;
  }
  return to_float(enough);
}

PLAYHEAD_INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Exponential noise for the ids from `first`. Dividing a probability by it adds Gumbel noise to the
// logit, for one logarithm instead of two.
PLAYHEAD_INLINE Vec noise(uint64_t key, int first) {
  const Bits ids = Bits(lane_numbers() + first);
  const Bits bits = scramble(scramble(ids + uint32_t(key)) ^ uint32_t(key >> 32));
  const Vec uniform = (__builtin_convertvector(Ints(bits >> 1), Vec) + 0.5f) * 0x1p-31f;
  return minus_log_complement(uniform < 1.f ? uniform : splat(1.f - 0x1p-24f));
}

// If the row is `processed`, the scores become the logits of the distribution that is drawn from.
inline int draw(const SampleRow& row, Scores scores, float* scratch) {
  const Scores race{row.processed ? scratch : scores.data, scores.size};
  const float top = largest(scores);
  float lowest = -kInfinity;
  if (row.top_k > 0 && row.top_k < row.vocab) {
    lowest = highest_cut(scores, lowest, top, row.top_k, [](Vec) { return splat(1.f); });
  }
  Vec sums{};
  for (int i = 0; i < scores.size; i += kLanes) {
    const Vec logits = load(scores.data + i);
    const Vec odds = logits >= lowest ? exp((logits - top) / row.temperature) : Vec{};
    store(race.data + i, odds);
    sums += odds;
  }
  float least = row.min_p;  // The likeliest token has odds of 1.
  if (row.top_p < 1) {
    least = highest_cut(race, least, 1.f, row.top_p * sum_lanes(sums), [](Vec v) { return v; });
  }
  if (row.processed) {
    // With no shift, a row that nothing has changed keeps the bits of its raw logprobs.
    const float shift = row.temperature == 1 ? 0 : top;
    for (int i = 0; i < scores.size; i += kLanes) {
      const Vec logits = load(scores.data + i);
      const Ints kept = (logits >= lowest) & (load(race.data + i) >= least);
      store(scores.data + i, kept != 0 ? (logits - shift) / row.temperature : splat(-kInfinity));
    }
  }
  for (int i = 0; i < race.size; i += kLanes) {
    const Vec odds = load(race.data + i);
    store(race.data + i, odds >= least ? odds / noise(row.noise_key, i) : Vec{});
  }
  return best_id(race);
}

inline Sampled sample(const SampleRow& row, float* scratch) {
  const Scores scores{scratch, ceil_div(row.vocab, kLanes) * kLanes};
  std::memcpy(scores.data, row.logits, row.vocab * sizeof(float));
  for (int i = row.vocab; i < scores.size; i++) scores.data[i] = -kInfinity;
  const float normaliser = log_sum_exp(scores);
  if (!__builtin_isfinite(normaliser)) return {0, __builtin_nanf("")};
  if (row.target >= 0) {
    if (row.rank) *row.rank = rank_of(row.target, scores);
    return report(row, row.target, row.logits, normaliser);
  }

  float* spare = scratch + scores.size;
  for (int i = 0; i < row.bias_count; i++) scores.data[row.bias_ids[i]] += row.bias_values[i];
  if (row.repetition_penalty != 1 || row.frequency_penalty != 0 || row.presence_penalty != 0) {
    penalise(row, scores.data, spare);
  }
  if (row.mask) {
    apply_mask(row.mask, scores);
    if (largest(scores) == -kInfinity) return {0, __builtin_nanf("")};
  }
  const int drawn = row.temperature > 0 ? draw(row, scores, spare) : best_id(scores);
  const int token = min(drawn, row.vocab - 1);
  if (row.processed) return report(row, token, scores.data, log_sum_exp(scores));
  return report(row, token, row.logits, normaliser);
}

}  // namespace playhead::PLAYHEAD_ISA
