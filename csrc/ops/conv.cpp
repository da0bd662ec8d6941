// The causal, depthwise convolution of recurrent layers.
#include <algorithm>

#include "ops/recurrent.h"

namespace playhead {
namespace {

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
    // The weights and the ring are many short runs, which the CPU would fetch one by one.
    for (int i = 0; i < count; i += kMaxLanes) {
      for (int tap = 0; tap < taps; tap++) __builtin_prefetch(weights_[tap] + channel + i);
      for (int back = 1; back < taps; back++)
        __builtin_prefetch(kept(span.start + ring_ - back) + i);
    }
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

void record_conv(Recording& to, const Arguments& given) { to.append(Conv(to, given)); }

const Registration kConv("conv", record_conv);

}  // namespace
}  // namespace playhead
