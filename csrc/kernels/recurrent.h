// The kernels of recurrent layers: the short convolution and the gated delta rule.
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

// What every strip needs of a run of tokens.
struct DeltaInputs {
  float *queries, *keys;  // Normalised, as [token][key_dim].
  float decays[kDeltaTokens], betas[kDeltaTokens];
};

inline void normalise(const float* x, float factor, float* out, int count) {
  const float scale = factor / __builtin_sqrtf(dot(x, x, count) + 1e-6f);
  each_vector(count, [&](int i, auto io) { io.put(out + i, io.get(x + i) * scale); });
}

inline void prepare_inputs(const DeltaScan& scan, DeltaInputs& to) {
  const int dim = scan.key_dim;
  const float query_scale = 1.f / __builtin_sqrtf(dim);
  for (int t = 0; t < scan.count; t++) {
    const DeltaToken& token = scan.tokens[t];
    normalise(token.k, 1.f, to.keys + t * dim, dim);
    normalise(token.q, query_scale, to.queries + t * dim, dim);
    to.decays[t] = token.a + scan.dt_bias;
    to.betas[t] = token.b;
  }
  const Vec rate = exp(splat(scan.a_log));
  each_vector(scan.count, [&](int t, auto io) {
    io.put(to.decays + t, exp(-rate * softplus(io.get(to.decays + t))));
    io.put(to.betas + t, 1.f / (1.f + exp(-io.get(to.betas + t))));
  });
}

// One strip of `Vectors` vectors, which starts at `column`.
template <int Vectors>
class Strip {
 public:
  PLAYHEAD_INLINE Strip(const DeltaScan& scan, const DeltaInputs& inputs, int column)
      : scan_(scan), inputs_(inputs), column_(column), dim_(scan.key_dim) {}

  PLAYHEAD_INLINE void run() {
    const int offset = column_ * dim_, last = scan_.count - 1;
    const float* state = scan_.state + offset;
    recall(state);
    for (int t = 0; t < last; t++) {
      advance<true>(t, state, scan_.tokens[t].state + offset);
      state = scan_.tokens[t].state + offset;
    }
    advance<false>(last, state, scan_.tokens[last].state + offset);
  }

 private:
  static constexpr int kWidth = Vectors * kLanes;

  // The first token's key times the state. `advance` gives later tokens the same sums.
  PLAYHEAD_INLINE void recall(const float* state) {
    PLAYHEAD_UNROLL for (Vec& sum : recalled_) sum = Vec{};
    for (int i = 0; i < dim_; i++, state += kWidth) {
      const Vec key = splat(inputs_.keys[i]);
      PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
        recalled_[v] = fma(key, load(state + v * kLanes), recalled_[v]);
      }
    }
  }

  // One pass decays the state, adds the token, reads its result and looks up the next key.
  template <bool HasNext>
  PLAYHEAD_INLINE void advance(int t, const float* from, float* to) {
    const DeltaToken& token = scan_.tokens[t];
    const int columns = min(kWidth, scan_.value_dim - column_), dim = dim_;
    const Vec decay = splat(inputs_.decays[t]);
    float padded[kWidth];
    const float* value = token.v + column_;
    if (columns < kWidth) {
      std::memset(padded, 0, sizeof padded);
      value = static_cast<float*>(std::memcpy(padded, value, columns * sizeof(float)));
    }
    Vec deltas[Vectors], results[Vectors];
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
      deltas[v] = (load(value + v * kLanes) - decay * recalled_[v]) * inputs_.betas[t];
      results[v] = recalled_[v] = Vec{};
    }
    const float *keys = inputs_.keys + t * dim, *queries = inputs_.queries + t * dim;
    for (int i = 0; i < dim; i++, from += kWidth, to += kWidth) {
      const Vec key = splat(keys[i]), query = splat(queries[i]);
      const Vec next = HasNext ? splat(keys[dim + i]) : Vec{};
      PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) {
        const Vec state = fma(key, deltas[v], decay * load(from + v * kLanes));
        store(to + v * kLanes, state);
        results[v] = fma(query, state, results[v]);
        if (HasNext) recalled_[v] = fma(next, state, recalled_[v]);
      }
    }
    if (!token.out) return;
    float* out = columns < kWidth ? padded : token.out + column_;
    PLAYHEAD_UNROLL for (int v = 0; v < Vectors; v++) store(out + v * kLanes, results[v]);
    if (columns < kWidth) std::memcpy(token.out + column_, padded, columns * sizeof(float));
  }

  const DeltaScan& scan_;
  const DeltaInputs& inputs_;
  const int column_, dim_;
  Vec recalled_[Vectors];
};

template <int Vectors = kStripVectors>
void scan_strip(const DeltaScan& scan, const DeltaInputs& inputs, int column) {
  if constexpr (Vectors > 1) {
    if (scan.value_dim - column <= (Vectors - 1) * kLanes) {
      return scan_strip<Vectors - 1>(scan, inputs, column);
    }
  }
  Strip<Vectors>(scan, inputs, column).run();
}

inline void delta_rule(const DeltaScan& scan, float* scratch) {
  DeltaInputs inputs;
  inputs.keys = scratch;
  inputs.queries = scratch + kDeltaTokens * scan.key_dim;
  prepare_inputs(scan, inputs);
  for (int column = scan.first_column; column < scan.end_column; column += kStrip) {
    scan_strip(scan, inputs, column);
  }
}

}  // namespace playhead::PLAYHEAD_ISA
