// Paged attention. Keys and values are written to the cache and always read back from it, in blocks
// at fixed positions merged in order, so neither chunking nor a cache hit can change a result.
#include <algorithm>
#include <cmath>

#include "ops/attention_items.h"
#include "ops/ops.h"

namespace playhead {
namespace {

// Query rows that reuse a block of keys while it is in the cache.
constexpr int kQueryRows = 8 * kTileRows;

// A task should be at most one part in so many of a thread's work.
constexpr int kTasksPerThread = 4;

// Blocks that a thread claims at once, for which it gathers the queries once.
constexpr int kBlocksPerClaim = 4;

// Reading a block from memory takes about as long as attending to it with so many rows.
constexpr int kRowsPerRead = 8;

// Room for the partial results of blocks that were shared out: 4 MiB.
constexpr size_t kSharedFloats = 1 << 20;

// One layer's part of every page, key head by key head.
struct LayerCache {
  Grid<uint8_t> pages;
  int table;
  size_t offset;
  Dtype dtype;
  int heads;
  int dim;
  Floats scales;      // As the op's class has them.
  bool may_round;     // Whether float16 may be held as integers.
  int value_dim = 0;  // As in HeadCache.
};

// Which keys a token sees, and how much they count.
struct Scoring {
  float scale;
  int window, first_key;
  Floats sinks;  // For each query head, a score with no value. Empty for none.
  bool two_way;
};

AttentionKernels choose_kernels(const Device& device, const LayerCache& cache) {
  const KernelTable& table = device.kernels;
  if (device.exact || cache.value_dim || cache.dim % 2) return table.in_floats;
  if (cache.dtype == Dtype::bfloat16 && table.dots_bfloat16) return table.in_bfloat16;
  const bool fits = cache.dim >= kLeastIntegerDim && cache.dim <= kMostIntegerDim;
  return cache.dtype == Dtype::float16 && cache.may_round && fits ? table.in_integers
                                                                  : table.in_floats;
}

class Attention {
 public:
  Attention(Recording& to, Rows q, Rows k, Rows v, Rows q_tail, LayerCache cache, Scoring scoring,
            Rows out)
      : device_(to.device),
        step_(to.step),
        slots_(to.step.slots_in(cache.table)),
        q_(q),
        k_(k),
        v_(v),
        q_tail_(q_tail),
        out_(out),
        cache_(cache),
        scoring_(scoring),
        value_dim_(cache.value_dim ? cache.value_dim : cache.dim),
        group_(q.width / value_dim_ / cache.heads),
        item_tokens_(std::max(1, kQueryRows / group_)),
        stride_(round_up(cache.dim, kMaxLanes) + kMaxLanes),
        kernels_(choose_kernels(device_, cache)),
        items_(to.step, cache.table, scoring.window, scoring.two_way, item_tokens_) {}

  // Scores, then three tiles: the queries, the total so far and the next block.
  size_t scratch_floats() const { return kTileRows * kKeyBlock + 3 * tile_floats(item_tokens_); }

  void store_all(int tokens) const {
    each_row(device_, tokens, 4 * k_.width, [&](int token) {
      for (int head = 0; head < k_.width / value_dim_; head++) store(token, head);
    });
  }

  void operator()(int tokens) {
    items_.list();
    // Where no other task needs them, as in decode, a task stores the keys that it is about to
    // read.
    tasks_store_ = items_.cuts_no_sequence() && !cache_.value_dim;
    if (!tasks_store_) store_all(tokens);
    // Items that would leave threads idle are cut by block, or failing that, made smaller.
    for (int joined = items_.join(item_tokens_); !is_balanced(); joined = items_.join(joined / 2)) {
      if (items_.blocks() > std::ssize(items_.all()) &&
          tile_floats(items_.token_blocks()) * cache_.heads <= kSharedFloats) {
        heads_first_ = false;
        return attend_by_block();
      }
      if (!joined) break;
    }
    // A page's heads lie together. But the items of one sequence reuse a head's keys.
    heads_first_ = items_.cuts_no_sequence();
    attend_by_item();
  }

 private:
  struct Workspace {
    float *scores, *queries;
    Partial total, next;
  };

  size_t tile_floats(int tokens) const { return size_t(tokens) * group_ * stride_; }

  Workspace workspace(int thread) const {
    float *scores = device_.scratch(thread), *tiles = scores + kTileRows * kKeyBlock;
    const size_t tile = tile_floats(item_tokens_);
    return {scores, tiles, {tiles + tile, stride_}, {tiles + 2 * tile, stride_}};
  }

  HeadCache head_cache(int head) const {
    const size_t size = dtype_bytes(cache_.dtype);
    const size_t start = cache_.value_dim ? 0 : head * size * 2 * kPageSize * cache_.dim;
    return {cache_.pages.data + cache_.offset + start,
            cache_.dtype,
            cache_.dim,
            cache_.pages.width / size,
            cache_.value_dim,
            scale(head),
            scale(cache_.heads + head)};
  }

  float scale(int index) const {
    return cache_.scales.empty() ? 1 : cache_.scales[cache_.value_dim ? 0 : index];
  }

  // What makes up for the kernels' reading of an FP8 cache.
  float factor(int index) const {
    return cache_.dtype == Dtype::fp8 ? kFloat8Factor * scale(index) : 1;
  }

  void store(int token, int head) const {
    if (slots_[token] < kPageSize) return;  // The spare page, which many tokens may name.
    const float *key = k_[token] + head * cache_.dim, *value = v_[token] + head * cache_.dim;
    if (cache_.value_dim) std::swap(key, value);
    kernels_.store(head_cache(head), slots_[token], key, value);
  }

  bool is_balanced() const {
    size_t largest = 0, total = 0;
    for (const AttentionItem& item : items_.all()) {
      const size_t cost = size_t(item.blocks()) * (item.tokens * group_ + kRowsPerRead);
      largest = std::max(largest, cost);
      total += cost;
    }
    const int threads = device_.pool.threads();
    return threads == 1 || largest * kTasksPerThread * threads <= total * cache_.heads;
  }

  Partial from_row(Partial rows, int row) const { return {rows.data + row * stride_, stride_}; }

  // Calls body(row, token, query head) for each of an item's rows.
  template <class Body>
  void each_query(const AttentionItem& item, int head, const Body& body) const {
    int row = 0;
    for (const Queries& own : item.members) {
      for (int token = own.first_token; token < own.first_token + own.tokens; token++) {
        for (int i = 0; i < group_; i++) body(row++, token, head * group_ + i);
      }
    }
  }

  // Members of an item that read the same pages of a block. A row's result is the same whichever
  // rows are in its run.
  struct Run {
    const Queries& first;
    int row, rows;
    const Queries* next;  // The member after it, if any.
  };

  template <class Body>
  void each_run(const AttentionItem& item, int block, const Body& body) const {
    int row = 0;
    for (const Queries *next = item.members.data(), *end = next + item.members.size();
         next != end;) {
      const Queries& first = *next;
      int tokens = first.tokens;
      while (++next != end && next->shares(first, block)) tokens += next->tokens;
      if (block < first.end_block)
        body(Run{first, row, tokens * group_, next == end ? nullptr : next});
      row += tokens * group_;
    }
  }

  UpcomingPages pages_seen(const Queries& by, int head, int block) const {
    const int position = step_.token_positions[by.first_token], start = block * kKeyBlock;
    const int first = std::max(start, scoring_.window ? position + 1 - scoring_.window : 0);
    const int end = std::min(start + kKeyBlock, position + by.tokens);
    if (first >= end) return {};
    return {head_cache(head).data, by.pages + first / kPageSize,
            ceil_div(end, kPageSize) - first / kPageSize};
  }

  std::pair<const AttentionItem&, int> item_and_head(int task) const {
    const int items = int(items_.all().size());
    if (heads_first_) return {items_.all()[task / cache_.heads], task % cache_.heads};
    return {items_.all()[task % items], task / items};
  }

  // A thread goes through runs, then blocks, and then items and heads in either order.
  UpcomingPages pages_after(const Run& run, const AttentionItem& item, int head, int block) const {
    if (run.next) return pages_seen(*run.next, head, block);
    if (block + 1 < item.end_block) return pages_seen(item.members[0], head, block + 1);
    const int items = int(items_.all().size()), index = int(&item - items_.all().data());
    const int task = 1 + (heads_first_ ? index * cache_.heads + head : head * items + index);
    if (task == items * cache_.heads) return {};
    const auto [next, next_head] = item_and_head(task);
    return pages_seen(next.members[0], next_head, next.first_block);
  }

  void gather_queries(const AttentionItem& item, int head, float* to) const {
    const auto append = [&, scale = scoring_.scale * factor(head)](const float* from, int size) {
      to = std::transform(from, from + size, to, [scale](float x) { return x * scale; });
    };
    const int tail = cache_.dim - value_dim_;
    each_query(item, head, [&](int, int token, int query_head) {
      append(q_[token] + query_head * value_dim_, value_dim_);
      if (tail) append(q_tail_[token] + query_head * tail, tail);
      kernels_.round_query(to - cache_.dim, cache_.dim);
    });
  }

  void attend(const Run& run, const AttentionItem& item, int head, int block,
              const Workspace& space, Partial out) const {
    const Queries& own = run.first;
    for (int token = own.first_token; tasks_store_ && token < own.first_token + own.tokens;
         token++) {
      if (step_.token_positions[token] / kKeyBlock == block) store(token, head);
    }
    // Only a past block has a run of several sequences, and every row sees all of it.
    const bool looks_ahead = scoring_.two_way && block >= own.past_blocks;
    const QueryTile tile{space.queries + run.row * cache_.dim,
                         run.rows,
                         group_,
                         step_.token_positions[own.first_token],
                         scoring_.window,
                         own.pages,
                         scoring_.first_key,
                         looks_ahead ? &step_.token_ahead[own.first_token] : nullptr,
                         pages_after(run, item, head, block)};
    kernels_.attend(head_cache(head), tile, block, from_row(out, run.row), space.scores);
  }

  void merge(Partial total, Partial next, const Run& run) const {
    device_.kernels.merge_partial(from_row(total, run.row), from_row(next, run.row), run.rows,
                                  value_dim_);
  }

  void write_output(const AttentionItem& item, int head, Partial total) const {
    each_query(item, head, [&](int row, int token, int query_head) {
      const float* from = from_row(total, row).data;
      float sum = from[stride_ - 1];
      if (!scoring_.sinks.empty()) sum += std::exp(scoring_.sinks[query_head] - from[stride_ - 2]);
      const float share = factor(cache_.heads + head) / sum;
      std::transform(from, from + value_dim_, out_[token] + query_head * value_dim_,
                     [share](float x) { return x * share; });
    });
  }

  void attend_item(const AttentionItem& item, int head, const Workspace& space) const {
    gather_queries(item, head, space.queries);
    for (int block = item.first_block; block < item.end_block; block++) {
      const bool is_first = block == item.first_block;
      each_run(item, block, [&](const Run& run) {
        attend(run, item, head, block, space, is_first ? space.total : space.next);
        if (!is_first) merge(space.total, space.next, run);
      });
    }
    write_output(item, head, space.total);
  }

  // Items differ in cost, so a thread claims one at a time.
  void attend_by_item() const {
    const int items = int(items_.all().size());
    device_.pool.split(items * cache_.heads, 1, [&](int first, int end, int thread) {
      for (int task = first; task < end; task++) {
        const auto [item, head] = item_and_head(task);
        attend_item(item, head, workspace(thread));
      }
    });
  }

  void attend_by_block() const {
    const auto partial = [&](const AttentionItem& item, int head, int block) {
      const int tokens = head * items_.token_blocks() + item.token_blocks_before +
                         (block - item.first_block) * item.tokens;
      return Partial{device_.shared.data() + tile_floats(tokens), stride_};
    };
    const int blocks = items_.blocks(), items = int(items_.all().size());
    device_.pool.split(blocks * cache_.heads, kBlocksPerClaim, [&](int first, int end, int thread) {
      const Workspace space = workspace(thread);
      for (int task = first; task < end; task++) {
        const AttentionItem& item = items_.with_block(task % blocks);
        const int head = task / blocks,
                  block = item.first_block + task % blocks - item.blocks_before;
        if (task == first || block == item.first_block) gather_queries(item, head, space.queries);
        each_run(item, block, [&](const Run& run) {
          attend(run, item, head, block, space, partial(item, head, block));
        });
      }
    });
    const int floats = int(tile_floats(items_.token_blocks())) / items;
    each_row(device_, items * cache_.heads, floats, [&](int task) {
      const AttentionItem& item = items_.all()[task % items];
      const int head = task / items;
      const Partial total = partial(item, head, item.first_block);
      for (int block = item.first_block + 1; block < item.end_block; block++) {
        each_run(item, block,
                 [&](const Run& run) { merge(total, partial(item, head, block), run); });
      }
      write_output(item, head, total);
    });
  }

  Device& device_;
  const StepBuffers& step_;
  std::span<const int32_t> slots_;
  Rows q_, k_, v_, q_tail_, out_;
  LayerCache cache_;
  Scoring scoring_;
  int value_dim_, group_, item_tokens_, stride_;
  AttentionKernels kernels_;
  AttentionItems items_;
  bool tasks_store_ = false, heads_first_ = false;
};

// Every head reads the one latent. They are cut into groups all the same, to make several tasks.
int latent_groups(int heads) {
  int size = std::min(heads, 2 * kTileRows);
  while (heads % size) size--;
  return heads / size;
}

// With a latent cache, `k` is the latent, `v` the rest of the key and `q_tail` the rest of the
// query.
Attention checked_attention(Recording& to, const Arguments& given) {
  const Rows q = given.input(0), k = given.input(1), v = given.input(2), out = given.output(0);
  const std::optional<Rows> q_tail = given.optional_input(3);
  LayerCache cache{given.get<Grid<uint8_t>>("pages"), given.get<int>("table"),
                   given.get<size_t>("offset"),       given.get<Dtype>("dtype"),
                   given.get<int>("key_heads"),       given.get<int>("head_dim"),
                   given.get<Floats>("cache_scales"), given.get<bool>("may_round")};
  const Scoring scoring{given.get<float>("scale"), given.get<int>("window"),
                        given.get<int>("first_key"), given.get<Floats>("sinks"),
                        given.get<bool>("two_way")};
  require(to.part == Part::body, "it belongs to the body");
  require(cache.heads > 0 && cache.dim > 0 && int64_t{cache.heads} * cache.dim == k.width,
          "the keys do not match the cache");
  for (Rows value : {k, v})
    to.expect(value, (q_tail ? value : k).width, "keys and values differ in shape");
  for (Rows value : {q, out}) to.expect(value, q.width, "the output is misshapen");
  require(q.width % k.width == 0, "the key heads do not divide the query heads");
  require(scoring.sinks.empty() || std::ssize(scoring.sinks) == q.width / cache.dim,
          "the sinks do not match the heads");
  require(scoring.window >= 0 && scoring.window < 1 << 30 && scoring.first_key >= 0,
          "the window is out of range");
  require(cache.dtype == Dtype::bfloat16 || cache.dtype == Dtype::float16 ||
              cache.dtype == Dtype::float32 || cache.dtype == Dtype::fp8,
          "the cache must be bfloat16, float16, float32 or fp8");
  require(cache.scales.empty() || std::ssize(cache.scales) == (q_tail ? 1 : 2 * cache.heads),
          "the scales do not match the heads");
  require(cache.table >= 0 && cache.table < to.step.tables(), "there is no such page table");
  const size_t width = cache.pages.width;
  size_t used = dtype_bytes(cache.dtype) * kPageSize * (k.width + v.width);
  if (q_tail) {
    require(cache.heads == 1, "a latent has one head");
    to.expect(*q_tail, q.width / k.width * v.width, "the queries' tails are misshapen");
    cache.heads = latent_groups(q.width / k.width);
    cache.dim = k.width + v.width;
    cache.value_dim = k.width;
    used += kMaxLanes * sizeof(float);  // A vector may run past the last value's end.
  }
  require(cache.pages.rows == to.step.pages && cache.offset < width &&
              used <= width - cache.offset &&
              (reinterpret_cast<uintptr_t>(cache.pages.data) | cache.offset | width) % 4 == 0,
          "the cache does not match the page count");
  return {to, q, k, v, q_tail.value_or(Rows{}), cache, scoring, out};
}

void record_attention(Recording& to, const Arguments& given) {
  Attention attention = checked_attention(to, given);
  const size_t scratch = attention.scratch_floats();
  to.append(std::move(attention), scratch, kSharedFloats);
}

// Takes attention's arguments, but only keys and values, which stand in for the other rows.
void record_fill_pages(Recording& to, const Arguments& given) {
  const Rows k = given.input(0), v = given.input(1);
  const Attention attention = checked_attention(to, {{k, k, v}, {k}, given.named});
  to.append([attention](int tokens) { attention.store_all(tokens); });
}

const Registration kAttention("attention", record_attention);
const Registration kFillPages("fill_pages", record_fill_pages);

}  // namespace
}  // namespace playhead
