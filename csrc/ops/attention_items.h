// Cuts a step's attention into items of work. Sequences whose first pages are the same go into one
// item, so that those pages are read once for all of them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "ops/ops.h"

namespace playhead {

// Consecutive tokens of one sequence, and the blocks of keys that they see.
struct Queries {
  int first_token, tokens;
  int first_block, end_block;
  int past_blocks;  // Each token sees all of so many first blocks, and none of them is written now.
  const int32_t* pages;

  bool shares(const Queries& other, int block) const {
    constexpr int kPages = kKeyBlock / kPageSize;
    const int32_t* own = pages + block * kPages;
    return block < std::min(past_blocks, other.past_blocks) &&
           std::equal(own, own + kPages, other.pages + block * kPages);
  }
};

// What one task attends with, for one key head. Its members' rows lie one after the other.
struct AttentionItem {
  std::span<const Queries> members;
  int tokens;
  int first_block, end_block;
  int blocks_before, token_blocks_before;  // Summed over the earlier items.

  int blocks() const { return end_block - first_block; }
};

class AttentionItems {
 public:
  // An item has up to `most_tokens`.
  AttentionItems(const StepBuffers& step, int table, int window, bool two_way, int most_tokens)
      : step_(step), table_(table), window_(window), two_way_(two_way), most_tokens_(most_tokens) {
    queries_.reserve(step.sequence_offsets.size() + step.max_tokens() / most_tokens);
    items_.reserve(queries_.capacity());
  }

  // Lists the step's queries. Later tokens see more keys, so they come first and short tasks end
  // the op. Before them all come those that may share pages, in an order that makes them
  // neighbours.
  void list() {
    queries_.clear();
    for (int sequence = step_.sequences() - 1; sequence >= 0; sequence--) {
      if (may_share(sequence)) add(sequence);
    }
    sharers_ = int(queries_.size());
    std::ranges::sort(queries_, [](const Queries& a, const Queries& b) {
      // A block's last page stands for it: in the prefix cache it has only one line of ancestors.
      for (int block = 1; block <= std::min(a.past_blocks, b.past_blocks); block++) {
        const int last = block * (kKeyBlock / kPageSize) - 1;
        if (a.pages[last] != b.pages[last]) return a.pages[last] < b.pages[last];
      }
      return a.past_blocks < b.past_blocks;
    });
    for (int sequence = step_.sequences() - 1; sequence >= 0; sequence--) {
      if (!may_share(sequence)) add(sequence);
    }
  }

  // Makes the items, joining sequences up to so many tokens. Returns the most that it has joined.
  int join(int most_tokens) {
    items_.clear();
    int joined = 0;
    blocks_ = token_blocks_ = 0;
    for (int first = 0, end; first < std::ssize(queries_); first = end) {
      int tokens = queries_[first].tokens, end_block = queries_[first].end_block;
      for (end = first + 1; end < sharers_ && tokens + queries_[end].tokens <= most_tokens &&
                            queries_[end].shares(queries_[first], 0);
           end++) {
        joined = std::max(joined, tokens += queries_[end].tokens);
        end_block = std::max(end_block, queries_[end].end_block);
      }
      items_.push_back({{&queries_[first], size_t(end - first)},
                        tokens,
                        queries_[first].first_block,
                        end_block,
                        blocks_,
                        token_blocks_});
      blocks_ += items_.back().blocks();
      token_blocks_ += items_.back().blocks() * tokens;
    }
    return joined;
  }

  std::span<const AttentionItem> all() const { return items_; }
  int blocks() const { return blocks_; }
  int token_blocks() const { return token_blocks_; }
  bool cuts_no_sequence() const { return std::ssize(queries_) == step_.sequences(); }

  // The item that has this one of all the items' blocks.
  const AttentionItem& with_block(int block) const {
    return std::ranges::upper_bound(items_, block, {}, &AttentionItem::blocks_before)[-1];
  }

 private:
  bool may_share(int sequence) const {
    const int first = step_.sequence_offsets[sequence], end = step_.sequence_offsets[sequence + 1];
    return !window_ && end - first < most_tokens_ && step_.token_positions[first] >= kKeyBlock;
  }

  void add(int sequence) {
    const int start = step_.sequence_offsets[sequence];
    const auto positions = step_.token_positions;
    for (int end = step_.sequence_offsets[sequence + 1]; end > start; end -= most_tokens_) {
      const int first = std::max(start, end - most_tokens_);
      const int first_key = window_ ? std::max(0, positions[first] + 1 - window_) : 0;
      const int last_key = positions[end - 1] + (two_way_ ? step_.token_ahead[end - 1] : 0);
      queries_.push_back({first, end - first, first_key / kKeyBlock, last_key / kKeyBlock + 1,
                          window_ ? 0 : positions[start] / kKeyBlock,
                          step_.pages_of(table_, step_.token_seats[first])});
    }
  }

  const StepBuffers& step_;
  int table_, window_;
  bool two_way_;
  int most_tokens_;
  std::vector<Queries> queries_;
  std::vector<AttentionItem> items_;
  int sharers_ = 0, blocks_ = 0, token_blocks_ = 0;
};

}  // namespace playhead
