// The kernels of recurrent layers: the short convolution, the gated delta rule and Mamba-2.
//
// The columns of a head's state are independent, so lanes run over them and nothing is summed
// across lanes. A state is stored as strips of columns, each [key_dim][its columns], and one strip
// stays in the first-level cache for a run of tokens.
#pragma once

#include "kernels/rowwise.h"

namespace playhead::PLAYHEAD_ISA {

// Each vector of a strip has two sums, and two FMA ports with a latency of four need eight.
constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;

inline void convolve(const Filters& filters, const float* const* rows, float* out, int count) {
  const float *weights = filters.weights, *bias = filters.bias;
  const int taps = filters.taps, stride = filters.stride;
  const bool activates = filters.silu;
  each_vector(count, [&](int i, auto io) {
    Vec sum = bias ? io.get(bias + i) : Vec{};
    for (int tap = 0; tap < taps; tap++) {
      sum = fma(io.get(weights + tap * stride + i), io.get(rows[tap] + i), sum);
    }
    io.put(out + i, activates ? silu(sum) : sum);
  });
}

// The columns of a token's value or result that one strip has. The head's last may be short.
template <int Vectors>
struct StripColumns {
  static constexpr int kWidth = Vectors * kLanes;

  int first, count;

  PLAYHEAD_INLINE void get(const float* row, Vec (&to)[Vectors]) const {
    float padded[kWidth];
    row += first;
    if (count < kWidth) {
      std::memset(padded, 0, sizeof padded);
      row = static_cast<float*>(std::memcpy(padded, row, count * sizeof(float)));
    }
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) to[v] = load(row + v * kLanes);
  }

  PLAYHEAD_INLINE void put(float* row, const Vec (&from)[Vectors]) const {
    if (!row) return;
    float padded[kWidth];
    float* out = count < kWidth ? padded : row + first;
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) store(out + v * kLanes, from[v]);
    if (count < kWidth) std::memcpy(row + first, padded, count * sizeof(float));
  }
};

template <int Vectors = kStripVectors, class Body>
void with_strip(int first, int count, const Body& body) {
  if constexpr (Vectors > 1) {
    if (count <= (Vectors - 1) * kLanes) return with_strip<Vectors - 1>(first, count, body);
  }
  body(StripColumns<Vectors>{first, count});
}

template <class Body>
void each_strip(const ScanRun& run, const Body& body) {
  for (int column = run.first_column; column < run.end_column; column += kStrip) {
    with_strip(column, min(kStrip, run.value_dim - column), body);
  }
}

// What every strip of the delta rule needs of a run of tokens.
struct DeltaInputs {
  float *queries, *keys;  // Normalised, as [token][key_dim].
  float* decays;          // By token, or like the keys.
  float* lookups;         // The keys, times the decays if those are by channel.
  float betas[kScanTokens];
};

inline void normalise(const float* x, float factor, float* out, int count) {
  const float scale = factor / __builtin_sqrtf(dot(x, x, count) + 1e-6f);
  each_vector(count, [&](int i, auto io) { io.put(out + i, io.get(x + i) * scale); });
}

inline void prepare_inputs(const DeltaHead& head, const ScanRun& run, DeltaInputs& to) {
  const int dim = run.key_dim, decays = head.by_channel ? dim : 1;
  const float query_scale = 1.f / __builtin_sqrtf(dim);
  for (int t = 0; t < run.count; t++) {
    const ScanToken& token = run.tokens[t];
    normalise(token.k, 1.f, to.keys + t * dim, dim);
    normalise(token.q, query_scale, to.queries + t * dim, dim);
    if (head.by_channel) {
      add(token.a, head.dt_bias, to.decays + t * dim, dim);
    } else {
      to.decays[t] = *token.a + *head.dt_bias;
    }
    to.betas[t] = *token.b;
  }
  const Vec rate = exp(splat(head.a_log));
  each_vector(run.count * decays, [&](int i, auto io) {
    const Vec a = io.get(to.decays + i);
    io.put(to.decays + i,
           exp(head.is_bounded ? head.lower_bound / (1.f + exp(-rate * a)) : -rate * softplus(a)));
  });
  each_vector(run.count, [&](int t, auto io) {
    io.put(to.betas + t, 1.f / (1.f + exp(-io.get(to.betas + t))));
  });
  if (head.by_channel) multiply(to.keys, to.decays, to.lookups, run.count * dim);
}

// One strip of the delta rule.
template <bool ByChannel, int Vectors>
class DeltaStrip {
 public:
  PLAYHEAD_INLINE DeltaStrip(const ScanRun& run, const DeltaInputs& inputs,
                             StripColumns<Vectors> columns)
      : run_(run), inputs_(inputs), columns_(columns), dim_(run.key_dim) {}

  PLAYHEAD_INLINE void scan() {
    const int offset = columns_.first * dim_, last = run_.count - 1;
    const float* state = run_.state + offset;
    recall(state);
    for (int t = 0; t < last; t++) {
      advance<true>(t, state, run_.tokens[t].state + offset);
      state = run_.tokens[t].state + offset;
    }
    advance<false>(last, state, run_.tokens[last].state + offset);
  }

 private:
  static constexpr int kWidth = Vectors * kLanes;

  // The first token's key times the state. `advance` gives later tokens the same sums.
  PLAYHEAD_INLINE void recall(const float* state) {
    PLAYHEAD_UNROLL for (Vec& sum : recalled_) sum = Vec{};
    for (int i = 0; i < dim_; i++, state += kWidth) {
      const Vec key = splat(inputs_.lookups[i]);
      PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
        recalled_[v] = fma(key, load(state + v * kLanes), recalled_[v]);
      }
    }
  }

  // One pass decays the state, adds the token, reads its result and looks up the next key.
  template <bool HasNext>
  PLAYHEAD_INLINE void advance(int t, const float* from, float* to) {
    const int dim = dim_;
    const Vec of_head = splat(ByChannel ? 1.f : inputs_.decays[t]);
    Vec deltas[Vectors], results[Vectors];
    columns_.get(run_.tokens[t].v, deltas);
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
      deltas[v] = (deltas[v] - of_head * recalled_[v]) * inputs_.betas[t];
      results[v] = recalled_[v] = Vec{};
    }
    const float *keys = inputs_.keys + t * dim, *queries = inputs_.queries + t * dim;
    const float *decays = inputs_.decays + t * dim, *lookups = inputs_.lookups + (t + 1) * dim;
    for (int i = 0; i < dim; i++, from += kWidth, to += kWidth) {
      const Vec key = splat(keys[i]), query = splat(queries[i]);
      const Vec decay = ByChannel ? splat(decays[i]) : of_head;
      const Vec next = HasNext ? splat(lookups[i]) : Vec{};
      PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
        const Vec state = fma(key, deltas[v], decay * load(from + v * kLanes));
        store(to + v * kLanes, state);
        results[v] = fma(query, state, results[v]);
        if (HasNext) recalled_[v] = fma(next, state, recalled_[v]);
      }
    }
    columns_.put(run_.tokens[t].out, results);
  }

  const ScanRun& run_;
  const DeltaInputs& inputs_;
  const StripColumns<Vectors> columns_;
  const int dim_;
  Vec recalled_[Vectors];
};

inline void delta_rule(const DeltaHead& head, const ScanRun& run, float* scratch) {
  const int floats = kScanTokens * run.key_dim;
  DeltaInputs inputs;
  inputs.keys = scratch;
  inputs.queries = scratch + floats;
  inputs.decays = scratch + 2 * floats;
  inputs.lookups = head.by_channel ? scratch + 3 * floats : inputs.keys;
  prepare_inputs(head, run, inputs);
  each_strip(run, [&]<int Vectors>(StripColumns<Vectors> columns) {
    if (head.by_channel) return DeltaStrip<true, Vectors>(run, inputs, columns).scan();
    DeltaStrip<false, Vectors>(run, inputs, columns).scan();
  });
}

constexpr int kStateAhead = 1024;  // Floats that memory sends in one latency.

PLAYHEAD_INLINE void prefetch_floats(const float* from, int count) {
  PLAYHEAD_UNROLL for (int i = 0; i < count; i += kMaxLanes) __builtin_prefetch(from + i);
}

// What every strip of Mamba-2 needs of a run of tokens.
struct MambaInputs {
  float steps[kScanTokens], decays[kScanTokens];
  float skip;
};

// Takes one strip through `Tokens` tokens from the t-th on, in one pass. Rows of the state are
// independent, so each number gets the arithmetic that a pass for each token would give it.
template <int Tokens, int Vectors>
PLAYHEAD_INLINE void advance_mamba(const ScanRun& run, const MambaInputs& inputs,
                                   StripColumns<Vectors> columns, int t) {
  const ScanToken* tokens = run.tokens + t;
  const int dim = run.key_dim;
  const float* from = (t ? tokens[-1].state : run.state) + columns.first * dim;
  float* to = tokens->state + columns.first * dim;
  const float *keys[Tokens], *queries[Tokens];
  Vec decays[Tokens], added[Tokens][Vectors], results[Tokens][Vectors];
  // Tokens' rows are too far apart for the CPU's own prefetcher.
  for (int j = Tokens; j < min(2 * Tokens, run.count - t); j++) {
    prefetch_floats(tokens[j].v + columns.first, Vectors * kLanes);
    if (tokens[j].out) prefetch_floats(tokens[j].out + columns.first, Vectors * kLanes);
  }
  PLAYHEAD_UNROLL for (int j = 0; j < Tokens; j++) {
    keys[j] = tokens[j].k;
    queries[j] = tokens[j].q;
    decays[j] = splat(inputs.decays[t + j]);
    columns.get(tokens[j].v, added[j]);
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
      results[j][v] = added[j][v] * inputs.skip;
      added[j][v] *= inputs.steps[t + j];
    }
  }
  for (int i = 0; i < dim; i++, from += Vectors * kLanes, to += Vectors * kLanes) {
    // A pass for one token is decoding, which streams the states from memory.
    if (Tokens == 1) prefetch_floats(from + kStateAhead, Vectors * kLanes);
    Vec row[Vectors];
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) row[v] = load(from + v * kLanes);
    PLAYHEAD_UNROLL for (int j = 0; j < Tokens; j++) {
      const Vec key = splat(keys[j][i]), query = splat(queries[j][i]);
      PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
        row[v] = fma(decays[j], row[v], key * added[j][v]);
        results[j][v] = fma(query, row[v], results[j][v]);
      }
    }
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) store(to + v * kLanes, row[v]);
  }
  PLAYHEAD_UNROLL for (int j = 0; j < Tokens; j++) columns.put(tokens[j].out, results[j]);
}

inline void mamba2(const MambaHead& head, const ScanRun& run) {
  // A token in a pass keeps nine vectors in registers.
  constexpr int kTogether = kAccumulators / (2 * kStripVectors + 1);
  MambaInputs inputs{.steps = {}, .decays = {}, .skip = head.skip};
  for (int t = 0; t < run.count; t++) inputs.steps[t] = *run.tokens[t].a + head.dt_bias;
  const Vec rate = exp(splat(head.a_log));
  for (int t = 0; t < run.count; t += kLanes) {
    Vec step = max(splat(head.least_step), softplus(load(inputs.steps + t)));
    step = step > head.most_step ? splat(head.most_step) : step;
    store(inputs.steps + t, step);
    store(inputs.decays + t, exp(-rate * step));
  }
  each_strip(run, [&](auto columns) {
    for (int t = 0; t < run.count;) {
      const int end = t + kTogether;
      if (end <= run.count && run.tokens[end - 1].state == run.tokens[t].state) {
        advance_mamba<kTogether>(run, inputs, columns, t);
        t = end;
      } else {
        advance_mamba<1>(run, inputs, columns, t++);
      }
    }
  });
}

}  // namespace playhead::PLAYHEAD_ISA
