// From a quantised tensor in any checkpoint's layout to panels.
#pragma once

#include "kernels/quantised.h"

namespace playhead::PLAYHEAD_ISA {

// Packs the outputs of one panel.
class Repacker {
 public:
  Repacker(const QuantisedSource& from, const PackedMatrix& matrix, int panel)
      : from_(from),
        matrix_(matrix),
        at_(start_of(matrix, panel)),
        first_output_(size_t(panel) * kPanel),
        outputs_(min(kPanel, matrix.outputs - panel * kPanel)) {
    // Outputs past the last repeat its numbers, under a scale of zero.
    for (int j = 0; j < kPanel; j++) {
      output_bits_[j] = from.output_bits[first_output_ + min(j, outputs_ - 1)];
      rows_are_bytes_ &= output_bits_[j] % 8 == 0;
    }
  }

  void run() {
    if (outputs_ < kPanel) std::memset(at_.weights, 0, panel_bytes(matrix_));
    const int step = matrix_.dtype == Dtype::fp8 ? matrix_.group : kBlockInputs;
    for (int first = 0; first < matrix_.depth; first += step) {
      const int count = min(step, matrix_.depth - first);
      at_.enter(count);
      if (first % at_.layout.group == 0) write_header(first / matrix_.group);
      if (matrix_.span && first % matrix_.span == 0) write_factors(first / matrix_.span);
      matrix_.dtype == Dtype::fp8 ? write_bytes(first, count) : write_block(first);
      at_.weights += at_.layout.weight_bytes(count);
    }
  }

 private:
  void write_floats(const float* grid, size_t width, int column, uint8_t* row) const {
    for (int j = 0; j < outputs_; j++) {
      const float value = grid[(first_output_ + j) * width + column];
      matrix_.wide_scales ? narrow(value, reinterpret_cast<float*>(row) + j)
                          : narrow(value, reinterpret_cast<Half*>(row) + j);
    }
  }

  void write_header(int group) const {
    const size_t groups = ceil_div(matrix_.depth, matrix_.group);
    const auto write_row = [&](const void* grid, int column, uint8_t* row) {
      if (matrix_.scale_type == ScaleType::floats) {
        return write_floats(static_cast<const float*>(grid), groups, column, row);
      }
      for (int j = 0; j < outputs_; j++) {
        row[j] = static_cast<const uint8_t*>(grid)[(first_output_ + j) * groups + column];
      }
    };
    uint8_t* second = at_.header + at_.layout.scale_row;
    write_row(from_.scales, group, at_.header);
    if (at_.layout.in_halves) write_row(from_.scales, group + 1, second);
    if (matrix_.has_minimums) write_row(from_.minimums, group, second);
    for (int j = 0; matrix_.has_zeros && j < outputs_; j++) {
      reinterpret_cast<uint16_t*>(second)[j] = from_.zeros[(first_output_ + j) * groups + group];
    }
  }

  void write_factors(int span) const {
    const size_t spans = ceil_div(matrix_.depth, matrix_.span);
    write_floats(from_.factors, spans, span, at_.factors);
    if (!matrix_.has_minimums) return;
    write_floats(from_.minimum_factors, spans, span, at_.factors + at_.layout.factor_row);
  }

  void write_bytes(int first, int count) const {
    constexpr int kRun = 64;  // Inputs at a time, so that the scattered writes stay in L1.
    for (int start = 0; start < count; start += kRun) {
      for (int j = 0; j < outputs_; j++) {
        const uint64_t bit = output_bits_[j];
        for (int k = start; k < min(count, start + kRun); k++) {
          at_.weights[size_t(k) * kPanel + j] = from_.data[(bit + from_.input_bits[first + k]) / 8];
        }
      }
    }
  }

  // Reads a word for each output, with four inputs' fields at the bottom of its bytes. Most formats
  // keep the four in neighbouring bytes or nibbles, which one load reads.
  void read_four(const int64_t* input_bits, uint32_t (&words)[kPanel]) const {
    const int64_t first = input_bits[0], step = input_bits[1] - first;
    const bool is_regular =
        rows_are_bytes_ && input_bits[2] == first + 2 * step && input_bits[3] == first + 3 * step;
    const uint8_t* start = from_.data + first / 8;
    if (is_regular && step == 8) {
      for (int j = 0; j < kPanel; j++) words[j] = read<uint32_t>(start + output_bits_[j] / 8);
      for (uint32_t& word : words) word >>= first % 8;
    } else if (is_regular && step == 4 && first % 8 == 0) {
      for (int j = 0; j < kPanel; j++) words[j] = read<uint16_t>(start + output_bits_[j] / 8);
      for (uint32_t& word : words) {
        word = (word | word << 8) & 0x00ff00ff;
        word |= word << 4;
      }
    } else {
      for (int j = 0; j < kPanel; j++) {
        words[j] = 0;
        for (int i = 0; i < 4; i++) {
          const uint64_t bit = output_bits_[j] + input_bits[i];
          words[j] |= uint32_t(from_.data[bit / 8] >> bit % 8) << 8 * i;
        }
      }
    }
  }

  // Adds four inputs' fields of `width` bits to a row of words, `shift` bits up in their bytes.
  void add_four(const int64_t* input_bits, int width, int shift, uint32_t* row) const {
    const uint32_t mask = 0x01010101u * ((1 << width) - 1);
    uint32_t words[kPanel];
    read_four(input_bits, words);
    for (int j = 0; j < kPanel; j++) row[j] |= (words[j] & mask) << shift;
  }

  void write_block(int first) const {
    const int bits = at_.layout.bits, low = bits == 8 ? 8 : 4, high = bits - low;
    uint32_t rows[8][kPanel];
    std::memset(rows, 0, bits * sizeof rows[0]);
    // The rows of a panel are too many streams for the CPU to foresee.
    for (int j = 0; first % (4 * kBlockInputs) == 0 && j < kPanel; j++) {
      __builtin_prefetch(from_.data + (output_bits_[j] + from_.input_bits[first]) / 8 + 128);
    }
    for (int four = 0; four < kFours; four++) {
      const int k = first + 4 * four;
      add_four(from_.input_bits + k, low, four * low % 8, rows[four * low / 8]);
      if (high) add_four(from_.high_bits + k, high, four * high % 8, rows[4 + four * high / 8]);
    }
    std::memcpy(at_.weights, rows, bits * sizeof rows[0]);
  }

  const QuantisedSource& from_;
  const PackedMatrix& matrix_;
  PanelCursor at_;
  const size_t first_output_;
  const int outputs_;
  uint64_t output_bits_[kPanel];
  bool rows_are_bytes_ = true;
};

inline void pack_quantised_panel(const QuantisedSource& from, const PackedMatrix& matrix,
                                 int panel) {
  Repacker(from, matrix, panel).run();
}

}  // namespace playhead::PLAYHEAD_ISA
