// MTP's hidden states. Each seat saves its last few in a ring, and a token reads the one before it.
#include <algorithm>

#include "ops/ops.h"

namespace playhead {
namespace {

// A piece of each seat's recurrent state for each position, modulo the depth.
class Ring {
 public:
  Ring(Recording& to, const Arguments& given, int width)
      : state_table_(to.step.state_table),
        states_(given.get<Rows>("states")),
        pieces_(given.get<Grid<int32_t>>("pieces")) {
    require(to.part == Part::body, "it belongs to the body");
    require(states_.rows == to.step.pages && pieces_.rows > 0 && pieces_.width == 2,
            "the ring is misshapen");
    for (int piece = 0; piece < depth(); piece++) {
      const int column = pieces_[piece][0], offset = pieces_[piece][1];
      require(column >= 0 && column < state_table_.width && offset >= 0 &&
                  offset <= states_.width - width,
              "a piece of the ring is outside the state");
    }
  }

  int depth() const { return pieces_.rows; }

  float* at(int seat, int position) const {
    const int32_t* piece = pieces_[position % depth()];
    return states_[state_table_[seat][piece[0]]] + piece[1];
  }

 private:
  Grid<int32_t> state_table_;
  Rows states_;
  Grid<int32_t> pieces_;
};

void record_previous_hidden(Recording& to, const Arguments& given) {
  const std::optional<Rows> x = given.optional_input(0);
  const Rows out = given.output(0);
  for (Rows value : {out, x.value_or(out)}) to.expect(value, out.width, "a value is misshapen");
  record_rows(to, out.width, [=, ring = Ring(to, given, out.width), &step = to.step](int token) {
    const int seat = step.token_seats[token], position = step.token_positions[token];
    if (position == 0) return void(std::fill_n(out[token], out.width, 0.f));
    const bool in_step = x && token > 0 && step.token_seats[token - 1] == seat;
    std::copy_n(in_step ? (*x)[token - 1] : ring.at(seat, position - 1), out.width, out[token]);
  });
}

void record_save_hidden(Recording& to, const Arguments& given) {
  const Rows x = given.input(0);
  to.expect(x, x.width, "the value is misshapen");
  record_rows(to, x.width, [=, ring = Ring(to, given, x.width), &step = to.step](int token) {
    const int seat = step.token_seats[token], later = token + ring.depth();
    if (later < step.tokens() && step.token_seats[later] == seat) return;
    std::copy_n(x[token], x.width, ring.at(seat, step.token_positions[token]));
  });
}

const Registration kPreviousHidden("previous_hidden", record_previous_hidden);
const Registration kSaveHidden("save_hidden", record_save_hidden);

}  // namespace
}  // namespace playhead
