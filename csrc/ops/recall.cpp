// Gives each token a value of the position before it. Each seat keeps its last few, in a ring.
#include <algorithm>

#include "ops/ops.h"

namespace playhead {
namespace {

int checked_depth(Recording& to, Rows kept, Rows value) {
  require(to.part == Part::body, "recall: belongs to the body");
  to.expect(value, kept.width, "recall: the value does not match the ring");
  const int seats = to.step.history.rows;
  require(seats > 0 && kept.rows > 0 && kept.rows % seats == 0, "recall: a ring is misshapen");
  return kept.rows / seats;
}

}  // namespace

void record_recall(Recording& to, std::optional<Rows> x, Rows kept, Rows out) {
  const int depth = checked_depth(to, kept, out);
  if (x) checked_depth(to, kept, *x);
  record_rows(to, out.width, [=, &step = to.step](int token) {
    const int seat = step.token_seats[token], position = step.token_positions[token];
    if (position == 0) return void(std::fill_n(out[token], out.width, 0.f));
    const bool in_step = x && token > 0 && step.token_seats[token - 1] == seat;
    const float* from = in_step ? (*x)[token - 1] : kept[seat * depth + (position - 1) % depth];
    std::copy_n(from, out.width, out[token]);
  });
}

void record_keep(Recording& to, Rows x, Rows kept) {
  const int depth = checked_depth(to, kept, x);
  record_rows(to, x.width, [=, &step = to.step](int token) {
    const int seat = step.token_seats[token];
    if (token + depth < step.tokens() && step.token_seats[token + depth] == seat) return;
    std::copy_n(x[token], x.width, kept[seat * depth + step.token_positions[token] % depth]);
  });
}

}  // namespace playhead
