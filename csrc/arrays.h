// Arrays as the ops see them, and the way that the native side refuses bad ones.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace playhead {

// Python sees a ValueError.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// A contiguous two-dimensional array that someone else owns.
template <class T>
struct Grid {
  T* data = nullptr;
  int rows = 0;
  int width = 0;

  T* operator[](int row) const { return data + size_t(row) * width; }
};

using Rows = Grid<float>;

constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }
constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace playhead
