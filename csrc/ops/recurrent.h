// What the ops of recurrent layers share. Each token takes the same float32 arithmetic wherever it
// falls in a span, a batch or the log, and no state is rounded, so none of those can change a
// result.
#pragma once

#include "ops/ops.h"
#include "ops/pieces.h"

namespace playhead {

// The positions of one sequence in the step.
struct Span {
  int seat, start, end;
  int token_at_zero;  // Its token at a position is this plus the position.

  Span(const StepBuffers& step, int sequence) {
    const int first = step.sequence_offsets[sequence];
    seat = step.token_seats[first];
    start = step.token_positions[first];
    end = start + step.sequence_offsets[sequence + 1] - first;
    token_at_zero = first - start;
  }
  int token(int position) const { return token_at_zero + position; }
};

inline int checked_lookahead(const Arguments& given) {
  const int lookahead = given.get<int>("lookahead");
  require(lookahead >= 0 && lookahead < 1 << 16, "the lookahead is out of range");
  return lookahead;
}

}  // namespace playhead
