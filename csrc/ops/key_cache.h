// What sparse attention's ops share: a layer of stored keys, and queries with lanes over heads.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "ops/arguments.h"

namespace playhead {

// PART_TAIL and NO_MERIT of graph/ops/sparse.py.
constexpr int kPartTail = 8;
constexpr int32_t kNoMerit = std::numeric_limits<int32_t>::min();

// The arena holds floats, so a selection's integers go in as bytes.
inline void write_int(float* row, int place, int32_t value) { std::memcpy(row + place, &value, 4); }
inline int32_t read_int(const float* row, int place) {
  int32_t value;
  std::memcpy(&value, row + place, 4);
  return value;
}

// `KeyCache` of graph/ops/sparse.py, with its place in the pool.
class KeyCache {
 public:
  // `name` is of a list: page table, offset, type, width, group, first, window, scale, shard
  // and shards.
  KeyCache(Recording& to, const Arguments& given, const std::string& name)
      : step_(to.step), pages_(given.get<Grid<uint8_t>>("pages")) {
    const auto fields = given.get<Argument::List>(name);
    require(to.part == Part::body, "it belongs to the body");
    require(fields.size() == 10, "a cache of keys has ten fields");
    table = fields[0].as<int>();
    offset_ = fields[1].as<size_t>();
    dtype = fields[2].as<Dtype>();
    width = fields[3].as<int>();
    group = fields[4].as<int>();
    first = fields[5].as<int>();
    window = fields[6].as<int>();
    scale = fields[7].as<float>();
    shard = fields[8].as<int>();
    shards = fields[9].as<int>();
    require(table >= 0 && table < to.step.tables(), "there is no such page table");
    require(std::min(width, group) > 0 && std::min(first, window) >= 0 &&
                std::max({width, group, first, window}) < 1 << 24,
            "a size of the keys is out of range");
    require(shard >= 0 && shard < shards && int64_t{group} * shards < 1 << 24,
            "there is no such shard");
    apart_ = group * shards;
    require(is_float(dtype) || dtype == Dtype::fp8, "the cache must hold floats");
    is_paired = to.device.kernels.dots_bfloat16 && !to.device.exact && dtype == Dtype::bfloat16 &&
                width % 2 == 0;
    item_bytes = int(dtype_bytes(dtype));
    const size_t block = pages_.width, used = size_t(ceil_div(kPageSize, apart_)) * key_bytes();
    require(pages_.rows == to.step.pages && offset_ < block && used <= block - offset_ &&
                (reinterpret_cast<uintptr_t>(pages_.data) | offset_ | block) % 4 == 0,
            "the cache does not match the page count");
  }

  // The positions from `first` up to and including a token's.
  int positions_to(int token) const {
    return std::max(0, step_.token_positions[token] + 1 - first);
  }
  int keys_seen(int token) const { return positions_to(token) / group; }

  bool holds(int index) const { return index % shards == shard; }
  // How many of the keys before this one it holds.
  int held_before(int index) const { return (index + shards - 1 - shard) / shards; }
  int nth_held(int nth) const { return nth * shards + shard; }

  uint8_t* in_slot(int slot) const { return at(slot / kPageSize, slot % kPageSize); }
  // One of the keys that a token sees, and that it holds.
  const uint8_t* key(int token, int index) const {
    const unsigned end = first + (index + 1) * group - 1;
    return at(step_.pages_of(table, step_.token_seats[token])[end / kPageSize], end % kPageSize);
  }

  int table, item_bytes, width, group, first, window, shard, shards;
  Dtype dtype;
  float scale;
  bool is_paired;  // Whether queries and weights are rounded to bfloat16, for dot products.

 private:
  size_t key_bytes() const { return size_t(width) * item_bytes; }
  uint8_t* at(int block, unsigned within) const {
    return pages_[block] + offset_ + (apart_ == 1 ? within : within / apart_) * key_bytes();
  }

  const StepBuffers& step_;
  Grid<uint8_t> pages_;
  size_t offset_;
  int apart_;  // The positions from one key that it holds to the next.
};

// Writes scale * from[head][dim] as to[dim][stride], with zeros for the heads that pad a row.
inline void heads_to_columns(const float* from, int heads, int dim, float scale, float* to,
                             int stride) {
  // A cache line of each head at a time: heads are often a power of two apart, and share a set.
  for (int first = 0; first < dim; first += kMaxLanes) {
    const int end = std::min(dim, first + kMaxLanes);
    for (int head = 0; head < heads; head++) {
      for (int d = first; d < end; d++) to[d * stride + head] = from[head * dim + d] * scale;
    }
    for (int d = first; d < end; d++) std::fill_n(to + d * stride + heads, stride - heads, 0.f);
  }
}

}  // namespace playhead
