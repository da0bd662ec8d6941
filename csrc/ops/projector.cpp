#include "ops/projector.h"

#include <algorithm>
#include <utility>

namespace playhead {
namespace {

constexpr int kShrunkRows = 16, kRoundedRows = 4;  // In one task.
constexpr int kMostWanted = 64;  // Ranges of a block. More would push each other out of the cache.

bool round_alike(const PackedMatrix& a, const PackedMatrix& b) {
  if (a.input_scales || b.input_scales) return false;
  if (a.takes == Inputs::rotated && is_float(a.dtype) != is_float(b.dtype)) return false;
  if (a.takes != b.takes || a.depth != b.depth || !a.order != !b.order) return false;
  return !a.order || std::equal(a.order, a.order + a.depth, b.order);
}

}  // namespace

Projector::Projector(Recording& to, Rows x, const std::vector<Module>& modules,
                     const std::vector<int>& widths)
    : to_(to), kernels_(to.device.kernels), x_(x) {
  const auto take = [&](size_t floats_per_row) {
    return std::exchange(shared_floats_, shared_floats_ + floats_per_row * to.max_rows());
  };
  for (const Module& module : modules) {
    const PackedMatrix& weight = module.weight.packed;
    const int width = widths[members_.size()];
    require(module.weight.device == &to.device, "the weight is packed for another device");
    to.expect(x, weight.inputs, "the input does not match the weight");
    require(width >= weight.outputs, "the output does not match the weight");
    require(module.bias.empty() || std::ssize(module.bias) == weight.outputs,
            "the bias does not match the weight");

    const Site site{module.name, Site::linear, x.width, width, !members_.empty()};
    members_.push_back(
        {module, to.adapters.add_site(site), outputs_, take(kMaxRank),
         take(weight.takes == Inputs::floats ? 0 : kernels_.rounded_floats(weight))});
    outputs_ += width;
  }
}

// At each replay, since it depends on the weights' values, which an update changes.
void Projector::share_rounding() {
  for (auto member = members_.begin(); member != members_.end(); ++member) {
    const PackedMatrix& weight = member->module.weight.packed;
    const auto first = std::find_if(members_.begin(), member, [&](const Member& earlier) {
      return round_alike(earlier.module.weight.packed, weight);
    });
    member->rounds = first == member && weight.takes != Inputs::floats;
    member->rounded_at = first->room_at;
  }
}

float* Projector::rounded(const Member& member, int row) const {
  return to_.device.shared.data() + member.rounded_at +
         row * kernels_.rounded_floats(member.module.weight.packed);
}

float* Projector::shrunk(const Member& member, const Recording::Run& run, int row, int rank) const {
  return to_.device.shared.data() + member.shrunk_at + size_t(run.first) * kMaxRank +
         size_t(row - run.first) * rank;
}

void Projector::list_shrinks() {
  shrinks_.clear();
  for (const Recording::Run& run : to_.runs()) {
    for (int row = run.first; row < run.end; row += kShrunkRows) {
      for (const Member& member : members_) {
        const Patch* patch = to_.adapters.patch(run.slot, member.site);
        if (!patch || !patch->rank()) continue;
        shrinks_.push_back({patch, row, std::min(kShrunkRows, run.end - row),
                            shrunk(member, run, row, patch->rank())});
      }
    }
  }
}

void Projector::prepare(int rows) {
  share_rounding();
  list_shrinks();
  const int shrinks = int(shrinks_.size());
  const bool rounds = std::ranges::any_of(members_, &Member::rounds);
  const auto round = [&](int row) {
    for (const Member& member : members_) {
      if (!member.rounds) continue;
      kernels_.round_inputs(member.module.weight.packed, x_[row], rounded(member, row));
    }
  };
  if (!shrinks) return each_row(to_.device, rounds ? rows : 0, 2 * x_.width, round);
  to_.device.pool.run(shrinks + (rounds ? ceil_div(rows, kRoundedRows) : 0), [&](int task, int) {
    if (task < shrinks) {
      const auto& [patch, first_row, count, out] = shrinks_[task];
      return kernels_.shrink(patch->down.data, patch->rank(), x_.width, patch->scale, x_[first_row],
                             count, out);
    }
    const int first = (task - shrinks) * kRoundedRows;
    for (int row = first; row < std::min(rows, first + kRoundedRows); row++) round(row);
  });
}

// A batch over several adapters reads about as many bytes of theirs as of 4-bit weights, and does
// little with them. So a block fetches its own second halves of the updates while it multiplies by
// the base, and its share of the next op's first halves.
Wanted Projector::list_wanted(const Member& member, Block block, std::span<ByteRange> room) const {
  int count = 0;
  const auto want = [&](const void* data, size_t first, size_t end) {
    if (count < std::ssize(room))
      room[count++] = {static_cast<const uint8_t*>(data) + first, end - first};
  };
  const auto has_rows = [&](const Recording::Run& run) {
    return run.first < block.first_row + block.rows && run.end > block.first_row;
  };
  for (const Recording::Run& run : to_.runs()) {
    const Patch* patch = has_rows(run) ? to_.adapters.patch(run.slot, member.site) : nullptr;
    if (!patch || !patch->rank()) continue;
    const size_t each = patch->rank() * dtype_bytes(patch->up->packed.dtype);
    want(patch->up->packed.data, block.first_output * each,
         (block.first_output + block.outputs) * each);
  }
  if (block.first_row > 0 || to_.runs().empty()) return {room.data(), count};
  const auto [first_site, end_site] = to_.adapters.next_linears(member.site);
  const size_t before = member.outputs_before + block.first_output;
  for (const Recording::Run& run : to_.runs()) {
    for (int site = first_site; site < end_site; site++) {
      const Patch* patch = to_.adapters.patch(run.slot, site);
      if (!patch || !patch->rank()) continue;
      const size_t size = sizeof(uint16_t) * patch->rank() * patch->down.width;
      want(patch->down.data, size * before / outputs_, size * (before + block.outputs) / outputs_);
    }
  }
  return {room.data(), count};
}

Rows Projector::project(int module, Block block, float* scratch) const {
  const Member& member = members_[module];
  const PackedMatrix& weight = member.module.weight.packed;
  const Rows sums{scratch, block.rows, round_up(block.outputs, kernels_.panel)};
  ByteRange room[kMostWanted];
  const bool rounds = weight.takes != Inputs::floats;
  multiply_block(kernels_, weight, rounds ? rounded(member, block.first_row) : x_[block.first_row],
                 block, sums, list_wanted(member, block, room));

  // Rows before `biased` have had their bias: the base's, or the one that their adapter brings.
  int biased = 0;
  const auto add_bias = [&](Floats bias, int end) {
    const int count = std::min(block.outputs, int(bias.size()) - block.first_output);
    for (; count > 0 && biased < end; biased++) {
      kernels_.add(sums[biased], &bias[block.first_output], sums[biased], count);
    }
    biased = end;
  };
  for (const Recording::Run& run : to_.runs()) {
    const int first = std::max(run.first, block.first_row);
    const int end = std::min(run.end, block.first_row + block.rows);
    const Patch* patch = first < end ? to_.adapters.patch(run.slot, member.site) : nullptr;
    if (!patch) continue;
    apply_patch(kernels_, *patch, x_, shrunk(member, run, first, patch->rank()),
                {first, end - first, block.first_output, block.outputs},
                {sums[first - block.first_row], end - first, sums.width});
    if (patch->bias.empty()) continue;
    add_bias(member.module.bias, first - block.first_row);
    add_bias(patch->bias, end - block.first_row);
  }
  add_bias(member.module.bias, block.rows);
  return sums;
}

}  // namespace playhead
