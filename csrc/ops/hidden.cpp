// MTP's hidden states. Each seat saves its last few in a ring, and a token reads the one before it.
#include <algorithm>

#include "ops/ops.h"

namespace playhead {
namespace {

int checked_depth(Recording& to, Rows saved, Rows value) {
  require(to.part == Part::body, "it belongs to the body");
  to.expect(value, saved.width, "the value does not match the ring");
  const int seats = to.step.history.rows;
  require(seats > 0 && saved.rows > 0 && saved.rows % seats == 0, "a ring is misshapen");
  return saved.rows / seats;
}

void record_previous_hidden(Recording& to, const Arguments& given) {
  const std::optional<Rows> x = given.optional_input(0);
  const Rows saved = given.get<Rows>("saved"), out = given.output(0);
  const int depth = checked_depth(to, saved, out);
  if (x) checked_depth(to, saved, *x);
  record_rows(to, out.width, [=, &step = to.step](int token) {
    const int seat = step.token_seats[token], position = step.token_positions[token];
    if (position == 0) return void(std::fill_n(out[token], out.width, 0.f));
    const bool in_step = x && token > 0 && step.token_seats[token - 1] == seat;
    const float* from = in_step ? (*x)[token - 1] : saved[seat * depth + (position - 1) % depth];
    std::copy_n(from, out.width, out[token]);
  });
}

void record_save_hidden(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), saved = given.get<Rows>("saved");
  const int depth = checked_depth(to, saved, x);
  record_rows(to, x.width, [=, &step = to.step](int token) {
    const int seat = step.token_seats[token];
    if (token + depth < step.tokens() && step.token_seats[token + depth] == seat) return;
    std::copy_n(x[token], x.width, saved[seat * depth + step.token_positions[token] % depth]);
  });
}

const Registration kPreviousHidden("previous_hidden", record_previous_hidden);
const Registration kSaveHidden("save_hidden", record_save_hidden);

}  // namespace
}  // namespace playhead
