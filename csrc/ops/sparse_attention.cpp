// Attention over a list of keys for each token. The list is cut at fixed places and the parts are
// merged in order, so a result does not depend on how the work is shared out.
#include <cstring>

#include "ops/key_cache.h"
#include "ops/ops.h"

namespace playhead {
namespace {

// Heads that share each widened key: one tile of AVX-512. Their queries fit the second-level cache.
constexpr int kTaskHeads = 64;

// With fewer tasks than this for each thread, a token's list is shared out as well.
constexpr int kTasksPerThread = 4;

// Room for the partial results of the parts that were shared out: 16 MiB.
constexpr size_t kSharedFloats = 1 << 22;

std::optional<KeyCache> optional_cache(Recording& to, const Arguments& given, const char* name) {
  if (!given.get<std::optional<Argument::List>>(name)) return std::nullopt;
  return KeyCache(to, given, name);
}

class SparseAttention {
 public:
  SparseAttention(Recording& to, const Arguments& given)
      : device_(to.device),
        step_(to.step),
        as_first_draft_(given.get<bool>("as_first_draft")),
        q_(given.input(0)),
        out_(given.output(0)),
        keys_(optional_cache(to, given, "keys")),
        recent_(optional_cache(to, given, "recent")),
        sinks_(given.get<Floats>("sinks")),
        scale_(given.get<float>("scale")),
        value_dim_(given.get<int>("value_dim")),
        count_(given.get<int>("count")),
        group_(given.get<int>("group")),
        arranged_(to.device.pool.threads()) {
    require(keys_ || recent_, "it has no keys");
    require(value_dim_ > 0 && value_dim_ <= any().width && q_.width % value_dim_ == 0,
            "the queries do not match the values");
    require(group_ > 0 && count_ >= 0 && (!keys_ || group_ % keys_->group == 0),
            "the selection does not match the keys");
    require(!recent_ || (recent_->group == 1 && recent_->width == any().width &&
                         recent_->first == any().first && recent_->dtype == any().dtype &&
                         recent_->scale == any().scale),
            "the recent keys do not match the others");
    scale_ *= any().scale;
    heads_ = q_.width / value_dim_;
    stride_ = round_up(value_dim_, kValueStrip) + kMaxLanes;
    for (Rows value : {q_, out_}) to.expect(value, q_.width, "the output is misshapen");
    require(sinks_.empty() || std::ssize(sinks_) == heads_, "each head needs a sink");
    const int tail = any().width - value_dim_;
    if (tail) to.expect(tails_ = given.input(1), heads_ * tail, "the tails are misshapen");
    if (count_) {
      selection_ = given.input(tail ? 2 : 1);
      to.expect(selection_, 2 * count_, "the selection is misshapen");
    }
  }

  // The queries, the total so far, the next part, and the kernel's own.
  size_t scratch_floats() const {
    return query_floats() + 2 * partial_floats() + kListedKeys * (kTaskHeads + kValueStrip) +
           kTileRows * (any().width + kMaxLanes);
  }

  void operator()(int tokens) {
    std::ranges::fill(arranged_, -1);
    const int items = tokens * items_a_token(), threads = device_.pool.threads();
    if (threads > 1 && items < kTasksPerThread * threads) {
      int parts = 1;
      for (int token = 0; token < tokens; token++) parts = std::max(parts, list_of(token).parts());
      if (parts > 1 && partial_floats() * parts * items <= kSharedFloats) {
        return attend_by_part(items, parts);
      }
    }
    attend_by_item(items);
  }

 private:
  // A token's keys: `distant` of the selected ones, then recent ones from the index `oldest`.
  struct List {
    int groups, distant, oldest, size;

    int parts() const { return ceil_div(size, kListedKeys); }
  };

  // Some heads of one token.
  struct Item {
    int token, first_head, heads;
  };

  const KeyCache& any() const { return keys_ ? *keys_ : *recent_; }
  int items_a_token() const { return ceil_div(heads_, kTaskHeads); }
  size_t query_floats() const { return size_t(any().width) * kTaskHeads; }
  size_t partial_floats() const { return size_t(std::min(heads_, kTaskHeads)) * stride_; }

  Item item_at(int index) const {
    const int first = index % items_a_token() * kTaskHeads;
    return {index / items_a_token(), first, std::min(kTaskHeads, heads_ - first)};
  }

  List list_of(int token) const {
    const int unseen = as_first_draft_ ? step_.earlier_drafts(token) : 0;
    const int positions = std::max(0, any().positions_to(token) - unseen),
              groups = positions / group_;
    const int indices = count_ ? std::min(count_, groups) : groups;
    const int distant = keys_ ? indices * (group_ / keys_->group) : 0;
    if (!recent_) return {groups, distant, 0, distant};
    const int oldest = recent_->window ? std::max(0, positions - recent_->window) : groups * group_;
    return {groups, distant, oldest, distant + positions - oldest};
  }

  const void* key_at(int token, const List& list, int place) const {
    if (place >= list.distant) return recent_->key(token, list.oldest + place - list.distant);
    if (!count_) return keys_->key(token, place);
    const int each = group_ / keys_->group;
    uint32_t index;
    std::memcpy(&index, selection_[token] + place / each, sizeof index);
    // A launch may be run alone, on an arena that holds no selection.
    index = std::min(index, uint32_t(list.groups - 1));
    return keys_->key(token, int(index) * each + place % each);
  }

  void attend(int index, int part, Partial out, int thread) {
    const auto [token, first_head, heads] = item_at(index);
    const int stride = round_up(heads, kMaxLanes), dim = any().width, tail = dim - value_dim_;
    float* columns = device_.scratch(thread);
    if (std::exchange(arranged_[thread], index) != index) {
      heads_to_columns(q_[token] + first_head * value_dim_, heads, value_dim_, scale_, columns,
                       stride);
      if (tail) {
        heads_to_columns(tails_[token] + first_head * tail, heads, tail, scale_,
                         columns + value_dim_ * stride, stride);
      }
      if (any().is_paired) device_.kernels.pair_rows(columns, dim, stride);
    }
    const List list = list_of(token);
    const void* listed[kListedKeys];
    const int first = part * kListedKeys, count = std::min(kListedKeys, list.size - first);
    for (int i = 0; i < count; i++) listed[i] = key_at(token, list, first + i);
    device_.kernels.attend_listed({columns, heads, dim, stride, any().is_paired},
                                  {listed, count, any().dtype, any().item_bytes}, value_dim_, out,
                                  columns + query_floats() + 2 * partial_floats());
  }

  Partial own_partial(int thread, int which) const {
    return {device_.scratch(thread) + query_floats() + which * partial_floats(), stride_};
  }

  void write_output(const Item& item, Partial total, int thread) const {
    float* to = out_[item.token] + item.first_head * value_dim_;
    if (list_of(item.token).size == 0) return void(std::fill_n(to, item.heads * value_dim_, 0.f));
    if (!sinks_.empty()) {  // Each is one more key, whose value is zero.
      const Partial sinks = own_partial(thread, 1);
      std::fill_n(sinks.data, item.heads * stride_, 0.f);
      for (int head = 0; head < item.heads; head++) {
        sinks.data[(head + 1) * stride_ - 2] = sinks_[item.first_head + head];
        sinks.data[(head + 1) * stride_ - 1] = 1;
      }
      device_.kernels.merge_partial(total, sinks, item.heads, value_dim_);
    }
    for (int head = 0; head < item.heads; head++, to += value_dim_) {
      const float *from = total.data + head * stride_, share = any().scale / from[stride_ - 1];
      for (int d = 0; d < value_dim_; d++) to[d] = from[d] * share;
    }
  }

  // Later tokens see more keys, so they come first and short tasks end the op.
  void attend_by_item(int items) {
    device_.pool.run(items, [&](int task, int thread) {
      const int index = items - 1 - task;
      const Item item = item_at(index);
      const Partial total = own_partial(thread, 0), next = own_partial(thread, 1);
      for (int part = 0; part < list_of(item.token).parts(); part++) {
        attend(index, part, part ? next : total, thread);
        if (part) device_.kernels.merge_partial(total, next, item.heads, value_dim_);
      }
      write_output(item, total, thread);
    });
  }

  void attend_by_part(int items, int parts) {
    const auto partial = [&](int index, int part) {
      return Partial{device_.shared.data() + (index * parts + part) * partial_floats(), stride_};
    };
    device_.pool.run(items * parts, [&](int task, int thread) {
      const int index = task / parts, part = task % parts;
      if (part >= list_of(item_at(index).token).parts()) return;
      attend(index, part, partial(index, part), thread);
    });
    // Heads are merged a few at a time, so that every thread has some.
    constexpr int kMergedHeads = 8, kRuns = kTaskHeads / kMergedHeads;
    device_.pool.run(items * kRuns, [&](int task, int thread) {
      const int index = task / kRuns, skipped = task % kRuns * kMergedHeads;
      const Item whole = item_at(index);
      const Item item{whole.token, whole.first_head + skipped,
                      std::min(kMergedHeads, whole.heads - skipped)};
      if (item.heads <= 0) return;
      const auto rows_of = [&](int part) {
        return Partial{partial(index, part).data + skipped * stride_, stride_};
      };
      for (int part = 1; part < list_of(item.token).parts(); part++) {
        device_.kernels.merge_partial(rows_of(0), rows_of(part), item.heads, value_dim_);
      }
      write_output(item, rows_of(0), thread);
    });
  }

  Device& device_;
  const StepBuffers& step_;
  bool as_first_draft_;
  Rows q_, tails_, selection_, out_;
  std::optional<KeyCache> keys_, recent_;
  Floats sinks_;
  float scale_;
  int value_dim_, count_, group_, heads_, stride_;
  std::vector<int> arranged_;  // For each thread, the item whose queries its scratch holds.
};

void record_sparse_attention(Recording& to, const Arguments& given) {
  SparseAttention attention(to, given);
  const size_t scratch = attention.scratch_floats();
  to.append(std::move(attention), scratch, kSharedFloats);
}

const Registration kSparseAttention("sparse_attention", record_sparse_attention);

}  // namespace
}  // namespace playhead
