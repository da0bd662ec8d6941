// Adapters as tables that launches read at replay, so that a new one needs no new recording.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "matrix.h"

namespace playhead {

using Floats = std::span<const float>;

constexpr int kBaseSlot = 0;

// What an adapter does to one module, in this order; adapters/patch.py has the details.
struct Patch {
  std::optional<Matrix> weight;
  std::span<const int32_t> row_ids;  // Rising.
  Grid<const float> rows;
  Grid<const uint16_t> down;
  std::optional<Matrix> up;
  float scale = 1;
  Floats output_scale;
  Floats bias;

  int rank() const { return up ? up->packed.inputs : 0; }
};

struct Adapter {
  int vocab;
  std::map<std::string, Patch> patches;
};

// A module as the recorded op uses it.
struct Site {
  std::string module;
  enum Kind { linear, embedding, norm } kind;
  int inputs, outputs;
  bool joins = false;  // It is in the same op as the site before it.
};

class AdapterSlots {
 public:
  // `slots` counts the base model's. Logits are `largest_vocab` wide.
  AdapterSlots(Device& device, int slots, int vocab, int largest_vocab);

  Device& device;
  const int largest_vocab;

  // Registers a module. Call it while recording, before any slot is filled.
  int add_site(Site site);
  // Checks the adapter against every site. It must live until the slot is next set; null empties
  // it.
  void set(int slot, const Adapter* adapter);

  // The first site, and the end of the sites, of the next linear op after the one that has `site`.
  std::pair<int, int> next_linears(int site) const;

  std::span<const int> vocabs() const { return vocabs_; }
  const Patch* patch(int slot, int site) const {
    return slot == kBaseSlot ? nullptr : patches_[slot][site];
  }

 private:
  void check(const Site& site, const Patch& patch, int vocab) const;

  std::vector<Site> sites_;
  std::vector<int> vocabs_;
  std::vector<std::vector<const Patch*>> patches_;
};

}  // namespace playhead
