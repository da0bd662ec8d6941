// The scans: the gated delta rule and Mamba-2, which differ only in their kernels and weights.
#include <algorithm>

#include "ops/recurrent.h"

namespace playhead {
namespace {

// Its pieces are each head's state, in `cuts` runs of columns, and then the heads' logs. A log is a
// ring of entries, each with k, v and the gates as the model gave them.
class Scan {
 public:
  Scan(Recording& to, const Arguments& given)
      : device_(to.device),
        step_(to.step),
        mixed_(given.input(0)),
        a_(given.input(1)),
        b_(given.optional_input(2).value_or(Rows{})),
        out_(given.output(0)),
        starts_(given.get<std::vector<int>>("starts")),
        heads_(checked_size(given, "heads")),
        key_heads_(checked_size(given, "key_heads")),
        key_dim_(checked_size(given, "key_dim")),
        value_dim_(checked_size(given, "value_dim")),
        cuts_(checked_size(given, "cuts")),
        a_floats_(a_.width / heads_),
        b_floats_(given.inputs.size() > 2),
        state_floats_(key_dim_ * round_up(value_dim_ / cuts_, kMaxLanes)),
        lookahead_(checked_lookahead(given)),
        entry_floats_(checked_size(given, "entry_floats")),
        logs_per_piece_(checked_size(given, "logs_per_piece")),
        pieces_(to, given,
                std::max<int64_t>(state_floats_,
                                  int64_t{logs_per_piece_} * lookahead_ * entry_floats_)) {
    require(
        heads_ % key_heads_ == 0 && entry_floats_ >= key_dim_ + value_dim_ + a_floats_ + b_floats_,
        "the heads do not match their keys or their log");
    require(value_dim_ % cuts_ == 0, "the pieces do not divide a head");
    require(pieces_.size() == heads_ * cuts_ + (lookahead_ ? ceil_div(heads_, logs_per_piece_) : 0),
            "a piece of the state is missing");
    to.expect(a_, heads_ * std::max(1, a_floats_), "a gate is misshapen");
    if (b_floats_) to.expect(b_, heads_, "a gate is misshapen");
    to.expect(out_, heads_ * value_dim_, "the output is misshapen");
    const int keys = key_heads_ * key_dim_, widths[] = {keys, keys, out_.width};
    to.expect(mixed_, 2 * keys + out_.width, "the input is misshapen");
    require(starts_.size() == 3, "it needs the starts of q, k and v");
    for (int i = 0; i < 3; i++) {
      require(starts_[i] >= 0 && starts_[i] <= mixed_.width - widths[i],
              "q, k or v is outside the input");
    }
  }

  int heads() const { return heads_; }
  int key_dim() const { return key_dim_; }

  // `kernel` takes a head, a run of its tokens, and scratch.
  template <class Kernel>
  void append(Recording& to, Kernel kernel) const {
    to.add_check([*this] { check_step(); });
    // The kernel's scratch, then the state that runs ahead of the stored one.
    to.append([*this, kernel](int) { run(kernel); }, kernel_floats() + state_floats_);
  }

 private:
  static constexpr int kTasksPerThread = 4, kLargestSize = 1 << 14;

  static int checked_size(const Arguments& given, const char* name) {
    const int size = given.get<int>(name);
    require(size > 0 && size < kLargestSize, "a size is out of range");
    return size;
  }

  size_t kernel_floats() const { return 4 * kScanTokens * key_dim_; }

  void check_step() const {
    for (int sequence = 0; sequence < step_.sequences(); sequence++) {
      const Span span(step_, sequence);
      require(span.start - step_.state_from[span.seat] <= lookahead_ &&
                  span.end - step_.state_to[span.seat] <= lookahead_,
              "step: a state is further behind than its log reaches");
    }
  }

  template <class Kernel>
  void run(const Kernel& kernel) const {
    // A head's strips each prepare its inputs, so they are tasks only where heads are too few.
    const int threads = device_.pool.threads(), items = step_.sequences() * heads_;
    const bool has_few_heads = threads > 1 && heads_ < kTasksPerThread * threads;
    const int columns = has_few_heads && cuts_ == 1 ? device_.kernels.strip : value_dim_ / cuts_;
    const int parts = ceil_div(value_dim_, columns);
    device_.pool.run(items * parts, [&](int task, int thread) {
      const int item = task / parts, first = task % parts * columns;
      const Span span(step_, item / heads_);
      scan(kernel, span, item % heads_, first, std::min(value_dim_, first + columns), thread);
      if (parts == 1) log(span, item % heads_);
    });
    if (parts == 1 || !lookahead_) return;
    // Every strip has read the entries that these replace.
    each_row(device_, items, lookahead_ * entry_floats_,
             [&](int item) { log(Span(step_, item / heads_), item % heads_); });
  }

  ScanToken from_step(int token, int head) const {
    const float* row = mixed_[token];
    const int key = head / (heads_ / key_heads_) * key_dim_;
    return {row + starts_[0] + key,
            row + starts_[1] + key,
            row + starts_[2] + head * value_dim_,
            a_[token] + head * a_floats_,
            b_floats_ ? b_[token] + head : nullptr,
            out_[token] + head * value_dim_,
            nullptr};
  }

  float* log_entry(int seat, int head, int position) const {
    const int entry = head % logs_per_piece_ * lookahead_ + position % lookahead_;
    return pieces_.at(seat, heads_ * cuts_ + head / logs_per_piece_) + entry * entry_floats_;
  }

  ScanToken from_log(int seat, int head, int position) const {
    const float *k = log_entry(seat, head, position), *v = k + key_dim_, *a = v + value_dim_;
    return {k, k, v, a, a + a_floats_, nullptr, nullptr};
  }

  template <class Kernel>
  void scan(const Kernel& kernel, const Span& span, int head, int first_column, int end_column,
            int thread) const {
    const int from = step_.state_from[span.seat], to = step_.state_to[span.seat];
    // To the kernel, a piece is a whole head.
    const int width = value_dim_ / cuts_, cut = first_column / width, skipped = cut * width;
    first_column -= skipped;
    end_column -= skipped;
    float *stored = pieces_.at(span.seat, head * cuts_ + cut), *scratch = device_.scratch(thread);
    float* ahead = scratch + kernel_floats();
    if (from == 0) {
      const int columns = round_up(end_column, kMaxLanes) - first_column;
      std::fill_n(stored + first_column * key_dim_, columns * key_dim_, 0.f);
    }
    ScanToken tokens[kScanTokens];
    ScanRun run{key_dim_, width, first_column, end_column, stored, tokens, 0};
    for (int position = from; position < span.end; position++) {
      ScanToken& token = tokens[run.count++];
      token = position < span.start ? from_log(span.seat, head, position)
                                    : from_step(span.token(position), head);
      token.v += skipped;
      if (token.out) token.out += skipped;
      token.state = position < to ? stored : ahead;
      if (run.count == kScanTokens || position + 1 == span.end) {
        kernel(head, run, scratch);
        run.state = token.state;
        run.count = 0;
      }
    }
  }

  void log(const Span& span, int head) const {
    const int first = std::max(span.start, step_.state_to[span.seat]);
    for (int position = first; position < span.end; position++) {
      const ScanToken token = from_step(span.token(position), head);
      float* entry = std::copy_n(token.k, key_dim_, log_entry(span.seat, head, position));
      entry = std::copy_n(token.v, value_dim_, entry);
      entry = std::copy_n(token.a, a_floats_, entry);
      if (b_floats_) *entry = *token.b;
    }
  }

  Device& device_;
  const StepBuffers& step_;
  Rows mixed_, a_, b_, out_;
  std::vector<int> starts_;  // Of q, k and v, in a row of the first input.
  int heads_, key_heads_, key_dim_, value_dim_, cuts_, a_floats_, b_floats_, state_floats_;
  int lookahead_, entry_floats_, logs_per_piece_;
  Pieces pieces_;
};

Floats checked_vector(const Arguments& given, const char* name, int size) {
  const Floats vector = given.get<Floats>(name);
  require(std::ssize(vector) == size, "the heads do not match their weights");
  return vector;
}

void record_delta_rule(Recording& to, const Arguments& given) {
  const Scan scan(to, given);
  const int decays = given.input(1).width / scan.heads();
  require(given.inputs.size() == 3 && (decays == 1 || decays == scan.key_dim()),
          "it takes a by head or by channel, and b");
  const Floats a_log = checked_vector(given, "a_log", scan.heads());
  const Floats dt_bias = checked_vector(given, "dt_bias", scan.heads() * decays);
  const auto bound = given.get<std::optional<float>>("lower_bound");
  scan.append(to, [=, &kernels = to.device.kernels](int head, const ScanRun& run, float* scratch) {
    kernels.delta_rule(
        {a_log[head], &dt_bias[head * decays], decays > 1, bound.has_value(), bound.value_or(0)},
        run, scratch);
  });
}

void record_mamba2(Recording& to, const Arguments& given) {
  const Scan scan(to, given);
  const Floats a_log = checked_vector(given, "a_log", scan.heads());
  const Floats dt_bias = checked_vector(given, "dt_bias", scan.heads());
  const Floats skip = checked_vector(given, "skip", scan.heads());
  const float least = given.get<float>("least_step"), most = given.get<float>("most_step");
  scan.append(to, [=, &kernels = to.device.kernels](int head, const ScanRun& run, float*) {
    kernels.mamba2({a_log[head], dt_bias[head], skip[head], least, most}, run);
  });
}

const Registration kDeltaRule("delta_rule", record_delta_rule), kMamba2("mamba2", record_mamba2);

}  // namespace
}  // namespace playhead
