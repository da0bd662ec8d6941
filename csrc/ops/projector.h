// The sums of one input by several modules, with each row's adapter applied.
#pragma once

#include "ops/patched.h"

namespace playhead {

class Projector {
 public:
  // `widths` are those of the outputs.
  Projector(Recording& to, Rows x, const std::vector<Module>& modules,
            const std::vector<int>& widths);

  // The floats that this projector needs of the device's shared scratch.
  size_t shared_floats() const { return shared_floats_; }

  // Once a launch: rounds the input for the weights that ask, and shrinks it for each adapter.
  void prepare(int rows);
  // Leaves the block's sums for one module at the start of `scratch`.
  Rows project(int module, Block block, float* scratch) const;

 private:
  struct Member {
    Module module;
    int site;
    int outputs_before;         // Those of the earlier members.
    size_t shrunk_at, room_at;  // In the shared scratch.
    size_t rounded_at = 0;      // Its own room, or that of an earlier member which rounds alike.
    bool rounds = false;        // Into its own room.
  };
  struct Shrink {
    const Patch* patch;
    int first_row, rows;
    float* out;
  };

  float* rounded(const Member& member, int row) const;
  float* shrunk(const Member& member, const Recording::Run& run, int row, int rank) const;
  void share_rounding();
  void list_shrinks();
  Wanted list_wanted(const Member& member, Block block, std::span<ByteRange> room) const;

  const Recording& to_;
  const KernelTable& kernels_;
  Rows x_;
  std::vector<Member> members_;
  std::vector<Shrink> shrinks_;
  size_t shared_floats_ = 0;
  int outputs_ = 0;
};

}  // namespace playhead
