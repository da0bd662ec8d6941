// Cuts rows by outputs into tasks. The cut changes who computes a sum, never its order.
#pragma once

#include <algorithm>
#include <span>

#include "arrays.h"
#include "kernels/table.h"

namespace playhead {

// Twelve tiles: enough reuse to hide reading the weights, while their inputs stay in the L2 cache.
constexpr int kBlockRows = 12 * kTileRows;
constexpr int kBlockFloats = kBlockRows * 256;

struct Block {
  int first_row, rows;
  int first_output, outputs;  // The first is a multiple of the panel.
};

// Numbers the units of a product for `Pool::split`: by block of rows, then module, then outputs.
class Blocking {
 public:
  Blocking(int threads, int panel, int rows, std::span<const int> widths)
      : widths_(widths),
        rows_(rows),
        block_rows_(
            std::min(rows, round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows))) {
    // Four panels make the widest tile, and two the usual one. A smaller unit ends more evenly.
    set_unit(4 * panel);
    if (units() < 16 * threads) set_unit(2 * panel);
    if (units() < 4 * threads) set_unit(panel);
  }

  int units() const { return ceil_div(rows_, block_rows_) * across_; }

  // Covers the units from `first` to `end` with calls of body(module, block).
  template <class Body>
  void each_block(int first, int end, const Body& body) const {
    const int most = kBlockFloats / block_rows_ / unit_;
    while (first < end) {
      const int row = first / across_ * block_rows_;
      int module = 0, unit = first % across_;
      while (unit >= units_of(module)) unit -= units_of(module++);
      const int count = std::min({end - first, units_of(module) - unit, most});
      body(module, Block{row, std::min(block_rows_, rows_ - row), unit * unit_,
                         std::min(count * unit_, widths_[module] - unit * unit_)});
      first += count;
    }
  }

 private:
  int units_of(int module) const { return ceil_div(widths_[module], unit_); }

  void set_unit(int outputs) {
    unit_ = outputs;
    across_ = 0;
    for (int module = 0; module < std::ssize(widths_); module++) across_ += units_of(module);
  }

  std::span<const int> widths_;
  int rows_, block_rows_;
  int unit_, across_;  // The outputs in a unit, and the units in a block of rows.
};

}  // namespace playhead
