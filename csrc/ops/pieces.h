// Finds the pieces of one layer's recurrent state in the pool of blocks.
#pragma once

#include "ops/arguments.h"

namespace playhead {

// It takes two arguments: `states`, the pool as a row of floats for each block, and `pieces`, which
// has each piece's column of the state table and its offset in that block.
class Pieces {
 public:
  Pieces(Recording& to, const Arguments& given, int64_t floats)
      : state_table_(to.step.state_table),
        states_(given.get<Rows>("states")),
        pieces_(given.get<Grid<int32_t>>("pieces")) {
    require(to.part == Part::body, "it belongs to the body");
    require(states_.rows == to.step.pages && pieces_.rows > 0 && pieces_.width == 2,
            "the state is misshapen");
    for (int piece = 0; piece < size(); piece++) {
      const int column = pieces_[piece][0], offset = pieces_[piece][1];
      require(column >= 0 && column < state_table_.width && offset >= 0 &&
                  offset + floats <= states_.width,
              "a piece of the state is outside its block");
    }
  }

  int size() const { return pieces_.rows; }

  float* at(int seat, int piece) const {
    return states_[state_table_[seat][pieces_[piece][0]]] + pieces_[piece][1];
  }

 private:
  Grid<int32_t> state_table_;
  Rows states_;
  Grid<int32_t> pieces_;
};

}  // namespace playhead
