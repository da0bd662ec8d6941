// MTP's hidden states. Each seat saves its last few in a ring, and a token reads the one before it.
#include <algorithm>

#include "ops/ops.h"
#include "ops/pieces.h"

namespace playhead {
namespace {

// A ring has a piece for each position, modulo its size.
float* saved(const Pieces& ring, int seat, int position) {
  return ring.at(seat, position % ring.size());
}

void record_previous_hidden(Recording& to, const Arguments& given) {
  const std::optional<Rows> x = given.optional_input(0);
  const Rows out = given.output(0);
  for (Rows value : {out, x.value_or(out)}) to.expect(value, out.width, "a value is misshapen");
  record_rows(to, out.width, [=, ring = Pieces(to, given, out.width), &step = to.step](int token) {
    const int seat = step.token_seats[token], position = step.token_positions[token];
    if (position == 0) return void(std::fill_n(out[token], out.width, 0.f));
    const bool in_step = x && token > 0 && step.token_seats[token - 1] == seat;
    std::copy_n(in_step ? (*x)[token - 1] : saved(ring, seat, position - 1), out.width, out[token]);
  });
}

void record_save_hidden(Recording& to, const Arguments& given) {
  const Rows x = given.input(0);
  to.expect(x, x.width, "the value is misshapen");
  record_rows(to, x.width, [=, ring = Pieces(to, given, x.width), &step = to.step](int token) {
    const int seat = step.token_seats[token], later = token + ring.size();
    if (later < step.tokens() && step.token_seats[later] == seat) return;
    std::copy_n(x[token], x.width, saved(ring, seat, step.token_positions[token]));
  });
}

const Registration kPreviousHidden("previous_hidden", record_previous_hidden);
const Registration kSaveHidden("save_hidden", record_save_hidden);

}  // namespace
}  // namespace playhead
