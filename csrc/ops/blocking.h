// Cuts rows by outputs into tasks. The cut changes who computes a sum, never its order.
#pragma once

#include <algorithm>
#include <vector>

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

struct Task {
  int module;
  Block block;
};

// Tasks start large, so that a thread reads weights in long runs, and shrink towards the end, so
// that the threads finish together.
inline void cut_tasks(int threads, int panel, int rows, const std::vector<int>& widths,
                      std::vector<Task>& tasks) {
  const int block_rows =
      std::min(rows, round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows));
  int64_t left = 0;
  for (int width : widths) left += int64_t{width} * ceil_div(rows, block_rows);
  // Four panels make the widest tile; fewer only if threads would otherwise stand idle.
  int unit = 4 * panel;
  while (unit > panel && left / unit < 4 * threads) unit /= 2;
  const int most = kBlockFloats / block_rows / unit;

  tasks.clear();
  for (int row = 0; row < rows; row += block_rows) {
    for (int module = 0; module < std::ssize(widths); module++) {
      for (int first = 0; first < widths[module];) {
        const int units = int(std::clamp<int64_t>(left * 2 / 3 / threads / unit, 1, most));
        const int outputs = std::min(units * unit, widths[module] - first);
        tasks.push_back({module, {row, std::min(block_rows, rows - row), first, outputs}});
        first += outputs;
        left -= outputs;
      }
    }
  }
}

}  // namespace playhead
