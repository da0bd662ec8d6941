#include "adapter.h"

#include <algorithm>
#include <set>

namespace playhead {

AdapterSlots::AdapterSlots(Device& device, int slots, int vocab, int largest_vocab)
    : device(device), largest_vocab(largest_vocab) {
  require(slots > 0 && vocab > 0 && vocab <= largest_vocab,
          "adapter slots: a size is out of range");
  vocabs_.resize(slots);
  patches_.resize(slots);
  vocabs_[kBaseSlot] = vocab;
}

int AdapterSlots::add_site(Site site) {
  require(std::all_of(vocabs_.begin() + 1, vocabs_.end(), [](int vocab) { return vocab == 0; }),
          "adapter slots: a slot was filled before recording ended");
  sites_.push_back(std::move(site));
  return int(sites_.size()) - 1;
}

std::pair<int, int> AdapterSlots::next_linears(int site) const {
  const int count = int(sites_.size());
  int first = site + 1;
  while (first < count && (sites_[first].joins || sites_[first].kind != Site::linear)) first++;
  int end = std::min(first + 1, count);
  while (end < count && sites_[end].joins) end++;
  return {first, end};
}

void AdapterSlots::set(int slot, const Adapter* adapter) {
  require(slot > kBaseSlot && slot < std::ssize(vocabs_), "adapter: the slot is out of range");
  std::vector<const Patch*> table(sites_.size());
  if (adapter) {
    require(adapter->vocab > 0 && adapter->vocab <= largest_vocab,
            "adapter: the vocabulary is out of range");
    std::set<const Patch*> found;  // A module may be recorded twice.
    for (size_t i = 0; i < sites_.size(); i++) {
      const auto entry = adapter->patches.find(sites_[i].module);
      if (entry == adapter->patches.end()) continue;
      check(sites_[i], entry->second, adapter->vocab);
      found.insert(table[i] = &entry->second);
    }
    require(found.size() == adapter->patches.size(),
            "adapter: it patches a module that is not recorded");
  }
  const std::lock_guard lock(device.busy);
  patches_[slot] = std::move(table);
  vocabs_[slot] = adapter ? adapter->vocab : 0;
}

void AdapterSlots::check(const Site& site, const Patch& patch, int vocab) const {
  const bool table = site.kind == Site::embedding;
  const auto fits = [&](const Matrix& matrix, int inputs) {
    return matrix.device == &device && matrix.packed.group == 0 &&
           matrix.packed.takes == Inputs::floats && matrix.packed.inputs == inputs;
  };
  const auto covers = [&](Floats vector) { return std::ssize(vector) >= site.outputs; };
  if (site.kind == Site::norm) {
    return require(covers(patch.output_scale), "adapter: a norm's weight is too short");
  }
  const int row_width = table ? site.outputs : site.inputs;
  require(!patch.weight || fits(*patch.weight, row_width), "adapter: a weight is misshapen");
  require(patch.row_ids.empty() ||
              (patch.rows.rows == std::ssize(patch.row_ids) && patch.rows.width == row_width &&
               std::ranges::is_sorted(patch.row_ids)),
          "adapter: its replaced rows are misshapen");
  if (const int rank = patch.rank()) {
    require(rank <= kMaxRank && fits(*patch.up, rank) && patch.up->packed.outputs >= site.outputs &&
                patch.down.rows >= (table ? vocab : rank) &&
                patch.down.width == (table ? rank : site.inputs),
            "adapter: a low-rank update is misshapen");
  }
  for (Floats vector : {patch.output_scale, patch.bias}) {
    require(vector.empty() || covers(vector), "adapter: a scale or a bias is too short");
  }
}

}  // namespace playhead
