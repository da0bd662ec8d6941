// Fixed permutations of a vector's elements, written once for every width.
#pragma once

#include <utility>

#include "kernels/simd.h"

namespace playhead::PLAYHEAD_ISA {

template <class From, class V, int... Places>
PLAYHEAD_INLINE V shuffle_places(V a, V b, std::integer_sequence<int, Places...>) {
  return __builtin_shufflevector(a, b, From{}(Places)...);
}

// Element i of the result is element from(i) of `a` followed by `b`.
template <class V, class From>
PLAYHEAD_INLINE V shuffle(V a, V b, From) {
  return shuffle_places<From>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Transposes kLanes vectors in place. Each round interleaves the first half with the second.
template <class V>
PLAYHEAD_INLINE void transpose_square(V* rows) {
  PLAYHEAD_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    V zipped[kLanes];
    PLAYHEAD_UNROLL
    for (int i = 0; i < kLanes / 2; i++) {
      const V a = rows[i], b = rows[i + kLanes / 2];
      zipped[2 * i] = shuffle(a, b, [](int j) { return j % 2 * kLanes + j / 2; });
      zipped[2 * i + 1] = shuffle(a, b, [](int j) { return j % 2 * kLanes + (kLanes + j) / 2; });
    }
    PLAYHEAD_UNROLL
    for (int i = 0; i < kLanes; i++) rows[i] = zipped[i];
  }
}

}  // namespace playhead::PLAYHEAD_ISA
