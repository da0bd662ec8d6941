// Runs every kernel of a table on fixed inputs. Some tables ship without having run on hardware, so
// each must agree with the baseline before it is used.
#pragma once

#include <string>
#include <vector>

#include "kernels/table.h"

namespace playhead {

// One kernel's outputs, row by row, so that what fewer rows give is a prefix of what more give.
struct Observation {
  std::string kernel;
  std::vector<float> values;
};
using Observations = std::vector<Observation>;

// `rows` is from 1 to kMostObservedRows.
constexpr int kMostObservedRows = 20;
Observations observe(const KernelTable& table, int rows);

// The first kernel that differs by more than rounding, or nothing.
std::string first_difference(const Observations& found, const Observations& expected);

// The first kernel that differs from the baseline's, on one tile or several, in a few milliseconds.
std::string self_check(const KernelTable& table);

}  // namespace playhead
