// Hyper-connections. graph/ops/streams.py has the maths, and the layout of the gates.
#include <cmath>

#include "ops/ops.h"

namespace playhead {
namespace {

constexpr int kMostStreams = 8;
constexpr int kTaskRows = 2 * kTileRows;  // They share each read of the matrix.

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

class ReadStreams {
 public:
  ReadStreams(Recording& to, const Arguments& given)
      : device_(to.device),
        x_(given.input(0)),
        out_(given.output(0)),
        matrix_(given.get<Grid<const float>>("matrix")),
        bias_(given.get<Floats>("bias")),
        scales_(given.get<Floats>("scales")),
        n_(given.get<int>("streams")),
        iterations_(given.get<int>("iterations")),
        eps_(given.get<float>("eps")),
        norm_eps_(given.get<float>("norm_eps")) {
    require(n_ > 0 && n_ <= kMostStreams, "it has no streams, or too many");
    to.expect(out_, out_.width, "the output cannot hold every row");
    to.expect(x_, n_ * out_.width, "the streams do not match the output");
    if (given.outputs.size() > 1) gates_ = given.output(1);
    if (gates_) to.expect(*gates_, 2 * n_ * (n_ + 1), "the gates do not match the streams");
    require(matrix_.rows == (gates_ ? n_ * (n_ + 2) : n_) && matrix_.width == x_.width &&
                std::ssize(bias_) == matrix_.rows && scales_.size() == (gates_ ? 3 : 1),
            "the weights do not match the streams");
  }

  int logits() const { return matrix_.rows; }

  // The matrix is cut too, so that all threads read it for a single row.
  void operator()(int rows) const {
    const Rows sums{device_.shared.data(), rows, logits()};
    const int parts = ceil_div(logits(), kStreamLogits);
    device_.pool.run(ceil_div(rows, kTaskRows) * parts, [&](int task, int) {
      const int row = task / parts * kTaskRows, first = task % parts * kStreamLogits;
      device_.kernels.stream_logits(x_[row], std::min(kTaskRows, rows - row), matrix_[first],
                                    std::min(kStreamLogits, logits() - first), x_.width,
                                    sums[row] + first, sums.width);
    });
    each_row(device_, rows, x_.width, [&](int row) { finish(row, sums[row]); });
  }

 private:
  void finish(int row, float* values) const {
    const float squares = device_.kernels.dot(x_[row], x_[row], x_.width);
    const float norm = 1 / std::sqrt(squares / float(x_.width) + norm_eps_);
    for (int i = 0; i < logits(); i++) {
      values[i] = values[i] * norm * scales_[std::min(i / n_, 2)] + bias_[i];
    }
    const float* streams[kMostStreams];
    for (int i = 0; i < n_; i++) {
      streams[i] = x_[row] + i * out_.width;
      values[i] = sigmoid(values[i]) + eps_;
    }
    device_.kernels.weighted_sum(streams, values, n_, out_[row], out_.width);
    if (!gates_) return;

    float* shares = values + 2 * n_;
    sinkhorn(shares);
    float* gate = (*gates_)[row];
    for (int j = 0; j < n_; j++) {
      for (int i = 0; i < n_; i++) *gate++ = shares[i * n_ + j];
      *gate++ = 2 * sigmoid(values[n_ + j]);
    }
    std::fill_n(gate, gates_->width / 2, 0.f);  // A float32 holds all of a gate.
  }

  void sinkhorn(float* shares) const {
    for (float* row = shares; row < shares + n_ * n_; row += n_) {
      const float top = *std::max_element(row, row + n_);
      float sum = 0;
      for (int j = 0; j < n_; j++) sum += row[j] = std::exp(row[j] - top);
      for (int j = 0; j < n_; j++) row[j] = row[j] / sum + eps_;
    }
    const auto normalise = [&](int line_stride, int stride) {
      for (int line = 0; line < n_; line++) {
        float *first = shares + line * line_stride, sum = 0;
        for (int i = 0; i < n_; i++) sum += first[i * stride];
        for (int i = 0; i < n_; i++) first[i * stride] /= sum + eps_;
      }
    };
    normalise(1, n_);
    for (int turn = 1; turn < iterations_; turn++) {
      normalise(n_, 1);
      normalise(1, n_);
    }
  }

  Device& device_;
  Rows x_, out_;
  std::optional<Rows> gates_;
  Grid<const float> matrix_;
  Floats bias_, scales_;
  int n_, iterations_;
  float eps_, norm_eps_;
};

void record_read_streams(Recording& to, const Arguments& given) {
  const ReadStreams read(to, given);
  to.append(read, 0, size_t(to.max_rows()) * read.logits());
}

void record_write_streams(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), added = given.input(1), gates = given.input(2);
  const Rows out = given.output(0);
  const auto n = given.get<int>("streams");
  require(n > 0 && n <= kMostStreams, "it has no streams, or too many");
  const int width = added.width;
  to.expect(added, width, "an input cannot hold every row");
  for (Rows value : {x, out}) to.expect(value, n * width, "the streams do not match the result");
  to.expect(gates, 2 * n * (n + 1), "the gates do not match the streams");
  record_rows(to, x.width, [=, kernel = to.device.kernels.weighted_sum](int row) {
    const float* terms[kMostStreams + 1];
    for (int i = 0; i < n; i++) terms[i] = x[row] + i * width;
    terms[n] = added[row];
    for (int j = 0; j < n; j++) {
      kernel(terms, gates[row] + j * (n + 1), n + 1, out[row] + j * width, width);
    }
  });
}

const Registration kReadStreams("read_streams", record_read_streams);
const Registration kWriteStreams("write_streams", record_write_streams);

}  // namespace
}  // namespace playhead
