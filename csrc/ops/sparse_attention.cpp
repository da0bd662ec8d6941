// Attention over a list of keys for each token. The list is cut at fixed places and the parts are
// merged in order, so a result does not depend on how the work is shared out.
#include <cmath>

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
                         recent_->scale == any().scale && recent_->shard == any().shard &&
                         recent_->shards == any().shards),
            "the recent keys do not match the others");
    scale_ *= any().scale;
    heads_ = q_.width / value_dim_;
    stride_ = round_up(value_dim_, kValueStrip) + kMaxLanes;
    out_stride_ = value_dim_ + (is_sharded() ? kPartTail : 0);
    to.expect(q_, q_.width, "the queries are misshapen");
    to.expect(out_, heads_ * out_stride_, "the output is misshapen");
    require(sinks_.empty() || !is_sharded(), "a shard has no sinks");
    require(sinks_.empty() || std::ssize(sinks_) == heads_, "each head needs a sink");
    const int tail = any().width - value_dim_;
    if (tail) to.expect(tails_ = given.input(1), heads_ * tail, "the tails are misshapen");
    if (count_) {
      selection_ = given.input(tail ? 2 : 1);
      to.expect(selection_, 2 * count_, "the selection is misshapen");
      require(keys_.has_value(), "it has no keys to select from");
      if (is_sharded()) held_counts_.resize(to.step.max_tokens());
    }
  }

  // The indices of a shard's selected keys come last.
  size_t scratch_floats() const {
    return working_floats() + (held_counts_.empty() ? 0 : size_t(count_) * keys_per_index());
  }

  void operator()(int tokens) {
    std::ranges::fill(arranged_, -1);
    if (!held_counts_.empty()) {
      each_row(device_, tokens, 8 * count_,
               [&](int token) { held_counts_[token] = list_held(token, nullptr); });
    }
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
  // A token's keys: `distant` of the selected ones, then recent ones from the `oldest`-th.
  // Each counts only the keys that the cache holds.
  struct List {
    int groups, distant, oldest, size;

    int parts() const { return ceil_div(size, kListedKeys); }
  };

  // Some heads of one token.
  struct Item {
    int token, first_head, heads;
  };

  const KeyCache& any() const { return keys_ ? *keys_ : *recent_; }
  bool is_sharded() const { return any().shards > 1; }
  int keys_per_index() const { return keys_ ? group_ / keys_->group : 0; }
  int items_a_token() const { return ceil_div(heads_, kTaskHeads); }
  size_t query_floats() const { return size_t(any().width) * kTaskHeads; }
  size_t partial_floats() const { return size_t(std::min(heads_, kTaskHeads)) * stride_; }

  // The queries, the total so far, the next part, and the kernel's own.
  size_t working_floats() const {
    return query_floats() + 2 * partial_floats() + kListedKeys * (kTaskHeads + kValueStrip) +
           kTileRows * (any().width + kMaxLanes);
  }

  Item item_at(int index) const {
    const int first = index % items_a_token() * kTaskHeads;
    return {index / items_a_token(), first, std::min(kTaskHeads, heads_ - first)};
  }

  int positions_seen(int token) const {
    const int unseen = as_first_draft_ ? step_.earlier_drafts(token) : 0;
    return std::max(0, any().positions_to(token) - unseen);
  }

  // The index of the key at one place of a token's selection.
  int selected(int token, int groups, int place) const {
    const int each = keys_per_index();
    // A launch may be run alone, on an arena that holds no selection.
    const uint32_t index = read_int(selection_[token], place / each);
    return int(std::min(index, uint32_t(groups - 1))) * each + place % each;
  }

  // Counts the selected keys that the shard holds, and lists them if there is a place for that.
  int list_held(int token, float* to) const {
    const int groups = positions_seen(token) / group_;
    int count = 0;
    for (int place = 0, end = std::min(count_, groups) * keys_per_index(); place < end; place++) {
      const int index = selected(token, groups, place);
      if (to) write_int(to, count, index);
      count += keys_->holds(index);
    }
    return count;
  }

  List list_of(int token) const {
    const int positions = positions_seen(token), groups = positions / group_;
    const int indices = count_ ? std::min(count_, groups) : groups;
    const int distant =
        held_counts_.empty() ? any().held_before(indices * keys_per_index()) : held_counts_[token];
    if (!recent_) return {groups, distant, 0, distant};
    const int oldest = recent_->window ? std::max(0, positions - recent_->window) : groups * group_;
    const int skipped = recent_->held_before(oldest);
    return {groups, distant, skipped, distant + recent_->held_before(positions) - skipped};
  }

  const void* key_at(int token, const List& list, int place, const float* held) const {
    if (place >= list.distant) {
      return recent_->key(token, recent_->nth_held(list.oldest + place - list.distant));
    }
    if (!count_) return keys_->key(token, keys_->nth_held(place));
    return keys_->key(token,
                      is_sharded() ? read_int(held, place) : selected(token, list.groups, place));
  }

  void attend(int index, int part, Partial out, int thread) {
    const auto [token, first_head, heads] = item_at(index);
    const int stride = round_up(heads, kMaxLanes), dim = any().width, tail = dim - value_dim_;
    float *columns = device_.scratch(thread), *held = columns + working_floats();
    if (std::exchange(arranged_[thread], index) != index) {
      heads_to_columns(q_[token] + first_head * value_dim_, heads, value_dim_, scale_, columns,
                       stride);
      if (tail) {
        heads_to_columns(tails_[token] + first_head * tail, heads, tail, scale_,
                         columns + value_dim_ * stride, stride);
      }
      if (any().is_paired) device_.kernels.pair_rows(columns, dim, stride);
      if (!held_counts_.empty()) list_held(token, held);
    }
    const List list = list_of(token);
    const void* listed[kListedKeys];
    const int first = part * kListedKeys, count = std::min(kListedKeys, list.size - first);
    for (int i = 0; i < count; i++) listed[i] = key_at(token, list, first + i, held);
    device_.kernels.attend_listed({columns, heads, dim, stride, any().is_paired},
                                  {listed, count, any().dtype, any().item_bytes}, value_dim_, out,
                                  columns + query_floats() + 2 * partial_floats());
  }

  Partial own_partial(int thread, int which) const {
    return {device_.scratch(thread) + query_floats() + which * partial_floats(), stride_};
  }

  void write_output(const Item& item, Partial total, int thread) const {
    float* to = out_[item.token] + item.first_head * out_stride_;
    if (list_of(item.token).size == 0) {
      for (int head = 0; head < item.heads; head++, to += out_stride_) {
        std::fill_n(to, value_dim_, 0.f);
        write_tail(-std::numeric_limits<float>::infinity(), 1, to);
      }
      return;
    }
    if (!sinks_.empty()) {  // Each is one more key, whose value is zero.
      const Partial sinks = own_partial(thread, 1);
      std::fill_n(sinks.data, item.heads * stride_, 0.f);
      for (int head = 0; head < item.heads; head++) {
        sinks.data[(head + 1) * stride_ - 2] = sinks_[item.first_head + head];
        sinks.data[(head + 1) * stride_ - 1] = 1;
      }
      device_.kernels.merge_partial(total, sinks, item.heads, value_dim_);
    }
    for (int head = 0; head < item.heads; head++, to += out_stride_) {
      const float *from = total.data + head * stride_, share = any().scale / from[stride_ - 1];
      for (int d = 0; d < value_dim_; d++) to[d] = from[d] * share;
      write_tail(from[stride_ - 2], from[stride_ - 1], to);
    }
  }

  // A shard's result is followed by what weighs it against the other shards'.
  void write_tail(float top, float sum, float* result) const {
    if (!is_sharded()) return;
    const float tail[kPartTail] = {top, std::log(sum)};
    std::ranges::copy(tail, result + value_dim_);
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
  int value_dim_, count_, group_, heads_, stride_, out_stride_;
  std::vector<int> held_counts_;  // For each token, if a shard has a selection.
  std::vector<int> arranged_;     // For each thread, the item whose queries its scratch holds.
};

void record_sparse_attention(Recording& to, const Arguments& given) {
  SparseAttention attention(to, given);
  const size_t scratch = attention.scratch_floats();
  to.append(std::move(attention), scratch, kSharedFloats);
}

const Registration kSparseAttention("sparse_attention", record_sparse_attention);

}  // namespace
}  // namespace playhead
