// Paged attention. Keys and values are written to the cache and always read back from it, in blocks
// at fixed positions merged in order, so neither chunking nor a cache hit can change a result.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace playhead {
namespace {

// Query rows that reuse a block of keys while it is in the cache.
constexpr int kQueryRows = 8 * kTileRows;

// With fewer tasks than this for each thread, a sequence's blocks are shared out as well.
constexpr int kTasksPerThread = 4;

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
  int value_dim = 0;  // As in HeadCache.
};

// Which keys a token sees, and how much they count.
struct Scoring {
  float scale;
  int window, first_key;
  Floats sinks;  // For each query head, a score with no value. Empty for none.
  bool sees_span;
};

// Consecutive tokens of one sequence, and the blocks of keys that they see.
struct Item {
  int first_token, tokens;
  int first_block, blocks;
  int blocks_before;  // Summed over the earlier items.
  int span_end;       // As in QueryTile.
};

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
        stride_(round_up(cache.dim, kMaxLanes) + kMaxLanes) {
    items_.reserve(step_.sequence_offsets.size() + step_.max_tokens() / item_tokens_);
  }

  // Scores, then three tiles: the queries, the total so far and the next block.
  size_t scratch_floats() const { return kTileRows * kKeyBlock + 3 * tile_floats(item_tokens_); }

  void store_all(int tokens) const {
    each_row(device_, tokens, 4 * k_.width, [&](int token) {
      for (int head = 0; head < k_.width / value_dim_; head++) store(token, head);
    });
  }

  void operator()(int tokens) {
    list_items();
    // Where no other task needs them, as in decode, a task stores the keys that it is about to
    // read.
    tasks_store_ = std::ssize(items_) == step_.sequences() && !cache_.value_dim;
    if (!tasks_store_) store_all(tokens);
    const int items = int(items_.size()), threads = device_.pool.threads();
    const int blocks = items_.back().blocks_before + items_.back().blocks;
    const size_t floats = tile_floats(std::min(tokens, item_tokens_));
    if (threads > 1 && items * cache_.heads < kTasksPerThread * threads && blocks > items &&
        floats * blocks * cache_.heads <= kSharedFloats) {
      attend_by_block(blocks, floats);
    } else {
      attend_by_item();
    }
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
    device_.kernels.store_key_value(head_cache(head), slots_[token], key, value);
  }

  void attend(const Item& item, int head, const QueryTile& tile, int block, Partial out,
              float* scores) const {
    for (int token = item.first_token; tasks_store_ && token < item.first_token + item.tokens;
         token++) {
      if (step_.token_positions[token] / kKeyBlock == block) store(token, head);
    }
    device_.kernels.attend_block(head_cache(head), tile, block, out, scores);
  }

  // Later tokens see more keys, so they are listed first and short tasks end the op.
  void list_items() {
    items_.clear();
    int blocks = 0;
    for (int sequence = step_.sequences() - 1; sequence >= 0; sequence--) {
      const int start = step_.sequence_offsets[sequence];
      const int last = step_.sequence_offsets[sequence + 1] - 1;
      const int span_end = scoring_.sees_span ? step_.token_positions[last] + 1 : 0;
      for (int end = last + 1; end > start; end -= item_tokens_) {
        const int first = std::max(start, end - item_tokens_);
        const int window = scoring_.window;
        const int first_key = window ? std::max(0, step_.token_positions[first] + 1 - window) : 0;
        const int first_block = first_key / kKeyBlock;
        const int last_key = step_.token_positions[span_end ? last : end - 1];
        const int count = last_key / kKeyBlock + 1 - first_block;
        items_.push_back({first, end - first, first_block, count, blocks, span_end});
        blocks += count;
      }
    }
  }

  QueryTile gather_queries(const Item& item, int head, float* queries) const {
    float* to = queries;
    const auto append = [&](Rows from, int row, int size) {
      const float* part =
          from[item.first_token + row / group_] + (head * group_ + row % group_) * size;
      to = std::transform(part, part + size, to,
                          [scale = scoring_.scale * factor(head)](float x) { return x * scale; });
    };
    for (int row = 0; row < item.tokens * group_; row++) {
      append(q_, row, value_dim_);
      if (cache_.value_dim) append(q_tail_, row, cache_.dim - value_dim_);
    }
    return {queries,
            item.tokens * group_,
            group_,
            step_.token_positions[item.first_token],
            scoring_.window,
            step_.pages_of(cache_.table, step_.token_seats[item.first_token]),
            scoring_.first_key,
            item.span_end};
  }

  void write_output(const Item& item, int head, Partial total) const {
    for (int row = 0; row < item.tokens * group_; row++) {
      const float* from = total.data + row * stride_;
      float* to =
          out_[item.first_token + row / group_] + (head * group_ + row % group_) * value_dim_;
      float sum = from[stride_ - 1];
      if (!scoring_.sinks.empty()) {
        sum += std::exp(scoring_.sinks[head * group_ + row % group_] - from[stride_ - 2]);
      }
      const float share = factor(cache_.heads + head) / sum;
      for (int d = 0; d < value_dim_; d++) to[d] = from[d] * share;
    }
  }

  void attend_by_item() const {
    const KernelTable& kernels = device_.kernels;
    const int items = int(items_.size());
    device_.pool.run(items * cache_.heads, [&](int task, int thread) {
      const Item& item = items_[task % items];
      const int head = task / items;
      const Workspace space = workspace(thread);
      const QueryTile tile = gather_queries(item, head, space.queries);
      attend(item, head, tile, item.first_block, space.total, space.scores);
      for (int i = 1; i < item.blocks; i++) {
        attend(item, head, tile, item.first_block + i, space.next, space.scores);
        kernels.merge_partial(space.total, space.next, tile.rows, value_dim_);
      }
      write_output(item, head, space.total);
    });
  }

  void attend_by_block(int blocks, size_t floats) const {
    const auto partial = [&](int head, int block) {
      return Partial{device_.shared.data() + (head * blocks + block) * floats, stride_};
    };
    device_.pool.run(blocks * cache_.heads, [&](int task, int thread) {
      const int head = task / blocks, block = task % blocks;
      const Item& item = *std::find_if(items_.begin(), items_.end(), [&](const Item& candidate) {
        return block < candidate.blocks_before + candidate.blocks;
      });
      const Workspace space = workspace(thread);
      attend(item, head, gather_queries(item, head, space.queries),
             item.first_block + block - item.blocks_before, partial(head, block), space.scores);
    });
    const int items = int(items_.size());
    each_row(device_, items * cache_.heads, int(floats) * blocks / items, [&](int task) {
      const Item& item = items_[task % items];
      const int head = task / items;
      const Partial total = partial(head, item.blocks_before);
      for (int i = 1; i < item.blocks; i++) {
        device_.kernels.merge_partial(total, partial(head, item.blocks_before + i),
                                      item.tokens * group_, value_dim_);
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
  std::vector<Item> items_;
  bool tasks_store_ = false;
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
                   given.get<Floats>("cache_scales")};
  const Scoring scoring{given.get<float>("scale"), given.get<int>("window"),
                        given.get<int>("first_key"), given.get<Floats>("sinks"),
                        given.get<bool>("sees_span")};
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
