// The ops that merge what the ranks of a context-parallel group have found among their own keys.
#include <cmath>
#include <cstring>
#include <limits>

#include "ops/key_cache.h"
#include "ops/ops.h"

namespace playhead {
namespace {

constexpr int kMostRanks = 256;

// Merges one head's parts, which lie `apart`, in the ranks' order.
void merge_head(const KernelTable& kernels, const float* first, int ranks, size_t apart, int dim,
                float sink, float* out) {
  const float* parts[kMostRanks];
  float shares[kMostRanks], top = std::max(sink, std::numeric_limits<float>::lowest());
  for (int rank = 0; rank < ranks; rank++) {
    parts[rank] = first + rank * apart;
    top = std::max(top, parts[rank][dim]);
  }
  float sum = std::exp(sink - top);
  for (int rank = 0; rank < ranks; rank++) {
    sum += shares[rank] = std::exp(parts[rank][dim] - top + parts[rank][dim + 1]);
  }
  for (int rank = 0; rank < ranks && sum != 0; rank++) shares[rank] /= sum;
  kernels.weighted_sum(parts, shares, ranks, out, dim);
}

void record_merge_attention(Recording& to, const Arguments& given) {
  const Rows parts = given.input(0), out = given.output(0);
  const int ranks = given.get<int>("ranks"), dim = given.get<int>("value_dim");
  const auto sinks = given.get<Floats>("sinks");
  require(ranks > 0 && ranks <= kMostRanks && dim > 0 && dim <= out.width,
          "a size is out of range");
  const int heads = out.width / dim, stride = dim + kPartTail;
  to.expect(out, heads * dim, "the output is misshapen");
  to.expect(parts, ranks * heads * stride, "the parts do not match the output");
  require(sinks.empty() || std::ssize(sinks) == heads, "each head needs a sink");
  record_rows(to, parts.width, [=, &kernels = to.device.kernels](int row) {
    for (int head = 0; head < heads; head++) {
      const float sink = sinks.empty() ? -std::numeric_limits<float>::infinity() : sinks[head];
      merge_head(kernels, parts[row] + head * stride, ranks, size_t(heads) * stride, dim, sink,
                 out[row] + head * dim);
    }
  });
}

// `candidates` is room for those of every rank.
void merge_selection(const float* lists, int ranks, int count, std::span<uint64_t> candidates,
                     float* out) {
  int found = 0;
  for (const float* list = lists; list != lists + size_t(ranks) * 4 * count; list += 4 * count) {
    for (int place = 0; place < count; place++) {
      // The best is the smallest: first by score, and then by position.
      const int32_t merit = read_int(list, count + place);
      const uint64_t demerit = int64_t{std::numeric_limits<int32_t>::max()} - merit;
      if (merit != kNoMerit) candidates[found++] = demerit << 32 | uint32_t(read_int(list, place));
    }
  }
  if (found < count) {
    for (int place = 0; place < count; place++) write_int(out, place, place);
    return;
  }
  const auto best = candidates.first(count);
  std::nth_element(candidates.begin(), candidates.begin() + count, candidates.begin() + found);
  for (uint64_t& candidate : best) candidate = uint32_t(candidate);
  std::ranges::sort(best);
  for (int place = 0; place < count; place++) write_int(out, place, int32_t(best[place]));
}

void record_merge_selections(Recording& to, const Arguments& given) {
  const Rows lists = given.input(0), out = given.output(0);
  const int count = out.width / 2;
  require(count > 0 && lists.width % (4 * count) == 0, "the lists do not match the output");
  for (Rows value : {lists, out}) to.expect(value, value.width, "a value is misshapen");
  const int ranks = lists.width / (4 * count);
  const size_t room = size_t(ranks) * count;
  to.append(
      [=, &device = to.device](int rows) {
        device.pool.run(rows, [&](int row, int thread) {
          const std::span candidates(reinterpret_cast<uint64_t*>(device.scratch(thread)), room);
          merge_selection(lists[row], ranks, count, candidates, out[row]);
        });
      },
      2 * room);
}

const Registration kMergeAttention("merge_attention", record_merge_attention);
const Registration kMergeSelections("merge_selections", record_merge_selections);

}  // namespace
}  // namespace playhead
