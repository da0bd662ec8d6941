// The ops of recurrent layers. Each token takes the same float32 arithmetic wherever it falls in a
// span, a batch or the log, and no state is rounded, so none of those can change a result.
#include <algorithm>

#include "ops/ops.h"
#include "ops/pieces.h"

namespace playhead {
namespace {

// The positions of one sequence in the step.
struct Span {
  int seat, start, end;
  int token_at_zero;  // Its token at a position is this plus the position.

  Span(const StepBuffers& step, int sequence) {
    const int first = step.sequence_offsets[sequence];
    seat = step.token_seats[first];
    start = step.token_positions[first];
    end = start + step.sequence_offsets[sequence + 1] - first;
    token_at_zero = first - start;
  }
  int token(int position) const { return token_at_zero + position; }
};

int checked_lookahead(const Arguments& given) {
  const int lookahead = given.get<int>("lookahead");
  require(lookahead >= 0 && lookahead < 1 << 16, "the lookahead is out of range");
  return lookahead;
}

// A piece of its state is a ring of some channels' last inputs, as [position mod ring][channel].
class Conv {
 public:
  Conv(Recording& to, const Arguments& given)
      : device_(to.device),
        step_(to.step),
        out_(given.output(0)),
        weights_(given.get<Rows>("weights")),
        bias_(given.get<Floats>("bias")),
        silu_(given.get<bool>("silu")),
        ring_(weights_.rows - 1 + checked_lookahead(given)),
        piece_channels_(given.get<int>("piece_channels")),
        runs_(cut_channels(to, given.inputs, piece_channels_)),
        pieces_(to, given, int64_t{ring_} * piece_channels_),
        zeros_(piece_channels_) {
    require(weights_.rows > 1 && weights_.rows <= kMostTaps, "it takes 2 to 16 taps");
    require(pieces_.size() == std::ssize(runs_), "a piece of the state is missing");
    const int channels = runs_.back().channel + runs_.back().count;
    require(weights_.width == channels && (bias_.empty() || std::ssize(bias_) == channels),
            "the weights do not match the inputs");
    to.expect(out_, channels, "the output is misshapen");
  }

  void operator()(int tokens) const {
    const int runs = int(runs_.size()), sequences = step_.sequences();
    const int cost = 4 * std::min(tokens / sequences, 1024) * piece_channels_;
    each_row(device_, sequences * runs, cost,
             [&](int item) { convolve(Span(step_, item / runs), item % runs); });
  }

 private:
  static constexpr int kMostTaps = 16;
  static constexpr int kRowsAhead = 3;  // Rows are too far apart for the CPU's own prefetcher.

  // The channels of one piece.
  struct Run {
    Rows x;
    int column, channel, count;  // Its start in `x`, and in the output.
  };

  static std::vector<Run> cut_channels(Recording& to, const std::vector<Rows>& inputs, int size) {
    require(!inputs.empty() && size > 0 && size < 1 << 16, "a size is out of range");
    std::vector<Run> runs;
    int channel = 0;
    for (Rows x : inputs) {
      to.expect(x, x.width, "an input cannot hold every token");
      for (int column = 0; column < x.width; column += size) {
        runs.push_back({x, column, channel + column, std::min(size, x.width - column)});
      }
      channel += x.width;
    }
    return runs;
  }

  void convolve(const Span& span, int piece) const {
    const auto& [x, column, channel, count] = runs_[piece];
    const int taps = weights_.rows;
    const Filters filters{weights_.data + channel, bias_.empty() ? nullptr : &bias_[channel], taps,
                          weights_.width, silu_};
    float* ring = pieces_.at(span.seat, piece);
    const auto kept = [&](int position) { return ring + position % ring_ * piece_channels_; };
    const float* rows[kMostTaps];
    for (int position = span.start; position < span.end; position++) {
      const int token = span.token(position);
      for (int i = 0; position + kRowsAhead < span.end && i < count; i += kMaxLanes) {
        __builtin_prefetch(x[token + kRowsAhead] + column + i);
        __builtin_prefetch(out_[token + kRowsAhead] + channel + i, 1);
      }
      for (int tap = 0, at = position + 1 - taps; tap < taps; tap++, at++) {
        rows[tap] = at >= span.start ? x[span.token(at)] + column
                    : at >= 0        ? kept(at)
                                     : zeros_.data();
      }
      device_.kernels.convolve(filters, rows, out_[token] + channel, count);
    }
    for (int position = std::max(span.start, span.end - ring_); position < span.end; position++) {
      std::copy_n(x[span.token(position)] + column, count, kept(position));
    }
  }

  Device& device_;
  const StepBuffers& step_;
  Rows out_, weights_;
  Floats bias_;
  bool silu_;
  int ring_, piece_channels_;
  std::vector<Run> runs_;
  Pieces pieces_;
  std::vector<float> zeros_;
};

// Its pieces are each head's state, and then the heads' logs. A log is a ring of entries, each
// with k, v, a and b as the model gave them.
class DeltaRule {
 public:
  DeltaRule(Recording& to, const Arguments& given)
      : device_(to.device),
        step_(to.step),
        qkv_(given.input(0)),
        a_(given.input(1)),
        b_(given.input(2)),
        out_(given.output(0)),
        a_log_(given.get<Floats>("a_log")),
        dt_bias_(given.get<Floats>("dt_bias")),
        heads_(a_.width),
        key_heads_(checked_size(given, "key_heads")),
        key_dim_(checked_size(given, "key_dim")),
        value_dim_(checked_size(given, "value_dim")),
        state_floats_(key_dim_ * round_up(value_dim_, kMaxLanes)),
        lookahead_(checked_lookahead(given)),
        entry_floats_(checked_size(given, "entry_floats")),
        logs_per_piece_(checked_size(given, "logs_per_piece")),
        pieces_(to, given,
                std::max<int64_t>(state_floats_,
                                  int64_t{logs_per_piece_} * lookahead_ * entry_floats_)) {
    require(heads_ < kLargestSize && heads_ % key_heads_ == 0 && std::ssize(a_log_) == heads_ &&
                std::ssize(dt_bias_) == heads_ && entry_floats_ >= key_dim_ + value_dim_ + 2,
            "the heads do not match their weights or their log");
    require(pieces_.size() == heads_ + (lookahead_ ? ceil_div(heads_, logs_per_piece_) : 0),
            "a piece of the state is missing");
    for (Rows value : {a_, b_}) to.expect(value, heads_, "a and b differ in shape");
    to.expect(out_, heads_ * value_dim_, "the output is misshapen");
    to.expect(qkv_, 2 * key_heads_ * key_dim_ + out_.width, "the input is misshapen");
  }

  // The kernel's own, then the state that runs ahead of the stored one.
  size_t scratch_floats() const { return kernel_floats() + state_floats_; }

  void check_step() const {
    for (int sequence = 0; sequence < step_.sequences(); sequence++) {
      const Span span(step_, sequence);
      require(span.start - step_.state_from[span.seat] <= lookahead_ &&
                  span.end - step_.state_to[span.seat] <= lookahead_,
              "step: a state is further behind than its log reaches");
    }
  }

  void operator()(int) const {
    // A head's strips repeat the normalising, so they are tasks only where heads are too few.
    const int threads = device_.pool.threads(), items = step_.sequences() * heads_;
    const bool has_few_heads = threads > 1 && heads_ < kTasksPerThread * threads;
    const int columns = has_few_heads ? device_.kernels.strip : value_dim_;
    const int parts = ceil_div(value_dim_, columns);
    device_.pool.run(items * parts, [&](int task, int thread) {
      const int item = task / parts, first = task % parts * columns;
      const Span span(step_, item / heads_);
      scan(span, item % heads_, first, std::min(value_dim_, first + columns), thread);
      if (parts == 1) log(span, item % heads_);
    });
    if (parts == 1 || !lookahead_) return;
    // Every strip has read the entries that these replace.
    each_row(device_, items, lookahead_ * entry_floats_,
             [&](int item) { log(Span(step_, item / heads_), item % heads_); });
  }

 private:
  static constexpr int kTasksPerThread = 4, kLargestSize = 1 << 14;

  static int checked_size(const Arguments& given, const char* name) {
    const int size = given.get<int>(name);
    require(size > 0 && size < kLargestSize, "a size is out of range");
    return size;
  }

  size_t kernel_floats() const { return 2 * kDeltaTokens * key_dim_; }

  DeltaToken from_step(int token, int head) const {
    const int keys = key_heads_ * key_dim_;
    const float* q = qkv_[token] + head / (heads_ / key_heads_) * key_dim_;
    return {q,
            q + keys,
            qkv_[token] + 2 * keys + head * value_dim_,
            a_[token][head],
            b_[token][head],
            out_[token] + head * value_dim_,
            nullptr};
  }

  float* log_entry(int seat, int head, int position) const {
    const int entry = head % logs_per_piece_ * lookahead_ + position % lookahead_;
    return pieces_.at(seat, heads_ + head / logs_per_piece_) + entry * entry_floats_;
  }

  DeltaToken from_log(int seat, int head, int position) const {
    const float *k = log_entry(seat, head, position), *v = k + key_dim_;
    return {k, k, v, v[value_dim_], v[value_dim_ + 1], nullptr, nullptr};
  }

  void scan(const Span& span, int head, int first_column, int end_column, int thread) const {
    const int from = step_.state_from[span.seat], to = step_.state_to[span.seat];
    float *stored = pieces_.at(span.seat, head), *scratch = device_.scratch(thread);
    float* ahead = scratch + kernel_floats();
    if (from == 0) {
      const int columns = round_up(end_column, kMaxLanes) - first_column;
      std::fill_n(stored + first_column * key_dim_, columns * key_dim_, 0.f);
    }
    DeltaToken tokens[kDeltaTokens];
    DeltaScan run{key_dim_,       value_dim_, first_column, end_column, a_log_[head],
                  dt_bias_[head], stored,     tokens,       0};
    for (int position = from; position < span.end; position++) {
      DeltaToken& token = tokens[run.count++];
      token = position < span.start ? from_log(span.seat, head, position)
                                    : from_step(span.token(position), head);
      token.state = position < to ? stored : ahead;
      if (run.count == kDeltaTokens || position + 1 == span.end) {
        device_.kernels.delta_rule(run, scratch);
        run.state = token.state;
        run.count = 0;
      }
    }
  }

  void log(const Span& span, int head) const {
    const int first = std::max(span.start, step_.state_to[span.seat]);
    for (int position = first; position < span.end; position++) {
      const DeltaToken token = from_step(span.token(position), head);
      float* entry = std::copy_n(token.k, key_dim_, log_entry(span.seat, head, position));
      entry = std::copy_n(token.v, value_dim_, entry);
      entry[0] = token.a;
      entry[1] = token.b;
    }
  }

  Device& device_;
  const StepBuffers& step_;
  Rows qkv_, a_, b_, out_;
  Floats a_log_, dt_bias_;
  int heads_, key_heads_, key_dim_, value_dim_, state_floats_;
  int lookahead_, entry_floats_, logs_per_piece_;
  Pieces pieces_;
};

void record_conv(Recording& to, const Arguments& given) { to.append(Conv(to, given)); }

void record_delta_rule(Recording& to, const Arguments& given) {
  const DeltaRule rule(to, given);
  to.add_check([rule] { rule.check_step(); });
  to.append(rule, rule.scratch_floats());
}

const Registration kConv("conv", record_conv), kDeltaRule("delta_rule", record_delta_rule);

}  // namespace
}  // namespace playhead
