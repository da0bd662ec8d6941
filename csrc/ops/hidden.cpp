// MTP's hidden states. Each seat saves its last few in a ring, and a token reads the one before it.
// The drafts of a round may share a selection of keys in the same way.
#include <algorithm>
#include <cstring>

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

// A selection's first half has its indices, as the bits of int32s.
void record_keep_selection(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  for (Rows value : {x, out}) to.expect(value, x.width, "a value is misshapen");
  const int count = x.width / 2;
  record_rows(to, x.width, [=, kept = Pieces(to, given, count), &step = to.step](int token) {
    const int seat = step.token_seats[token], first = token - step.earlier_drafts(token);
    const bool in_step = first >= 0 && step.token_seats[first] == seat;
    std::memcpy(out[token], in_step ? x[first] : kept.at(seat, 0), count * sizeof(int32_t));
    if (first == token) std::memcpy(kept.at(seat, 0), x[token], count * sizeof(int32_t));
  });
}

const Registration kKeepSelection("keep_selection", record_keep_selection);
const Registration kPreviousHidden("previous_hidden", record_previous_hidden);
const Registration kSaveHidden("save_hidden", record_save_hidden);

}  // namespace
}  // namespace playhead
