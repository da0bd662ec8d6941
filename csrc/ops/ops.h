// What the file of every op needs.
#pragma once

#include <algorithm>

#include "ops/arguments.h"

namespace playhead {

constexpr int kIdBase = 256;  // An expert's id is two digits, which any type of float holds.

// Calls body(row) for each of `rows`, in tasks large enough to repay handing them to a thread.
template <class Body>
void each_row(Device& device, int rows, int floats_per_row, const Body& body) {
  constexpr int kFloatsPerTask = 8192;
  const int run = ceil_div(kFloatsPerTask, floats_per_row);
  device.pool.split(ceil_div(rows, run), [&](int first, int end, int) {
    for (int row = first * run; row < std::min(rows, end * run); row++) body(row);
  });
}

// `cost` is the work in a row, in floats streamed.
template <class Body>
void record_rows(Recording& to, int cost, Body body) {
  to.append([&device = to.device, cost, body](int rows) { each_row(device, rows, cost, body); });
}

}  // namespace playhead
