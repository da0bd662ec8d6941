// The ops that make sparse attention's keys: they are normed, pooled and stored.
#include "ops/key_cache.h"
#include "ops/ops.h"
#include "ops/pieces.h"

namespace playhead {
namespace {

void record_layer_norm(Recording& to, const Arguments& given) {
  const Rows x = given.input(0), out = given.output(0);
  const auto gains = given.get<Floats>("weight"), bias = given.get<Floats>("bias");
  const auto eps = given.get<float>("eps");
  for (Rows value : {x, out}) to.expect(value, int(gains.size()), "the operands differ in shape");
  require(bias.size() == gains.size(), "the bias does not match the weight");
  record_rows(to, 2 * x.width, [=, &kernels = to.device.kernels](int row) {
    kernels.layer_norm(x[row], gains.data(), bias.data(), eps, out[row], x.width);
  });
}

void record_store_keys(Recording& to, const Arguments& given) {
  const KeyCache cache(to, given, "keys");
  int width = 0;
  for (Rows part : given.inputs) {
    to.expect(part, part.width, "an input cannot hold every token");
    width += part.width;
  }
  require(width == cache.width, "the inputs do not add up to a key");
  const std::span<const int32_t> slots = to.step.slots_in(cache.table);
  record_rows(to, width, [=, parts = given.inputs, &kernels = to.device.kernels](int token) {
    const int positions = cache.positions_to(token);
    // Slots under kPageSize are the spare page's, which many tokens may name.
    if (positions == 0 || positions % cache.group || slots[token] < kPageSize) return;
    if (!cache.holds(positions / cache.group - 1)) return;
    uint8_t* key = cache.in_slot(slots[token]);
    for (Rows part : parts) {
      kernels.store_key(part[token], part.width, cache.scale, cache.dtype, key);
      key += part.width * cache.item_bytes;
    }
  });
}

class Pooling {
 public:
  Pooling(Recording& to, const Arguments& given)
      : device_(to.device),
        step_(to.step),
        keys_(given.input(0)),
        gates_(given.input(1)),
        out_(given.output(0)),
        bias_(given.get<Rows>("bias")),
        first_(given.get<int>("first")),
        reach_(bias_.rows * (given.get<bool>("overlap") ? 2 : 1)),
        ring_(to, given, 2 * int64_t{keys_.width}) {
    require(bias_.rows > 0 && reach_ <= kMostPooled && first_ >= 0, "a size is out of range");
    for (Rows value : {keys_, gates_}) to.expect(value, bias_.width, "the bias does not match");
    to.expect(out_, bias_.width / (reach_ / bias_.rows), "the output is misshapen");
    require(ring_.size() >= reach_ - 1, "the ring is shorter than a group");
  }

  // The ring is written only once every token has read it.
  void operator()(int tokens) const {
    each_row(device_, tokens, 4 * keys_.width, [&](int token) { pool(token); });
    each_row(device_, tokens, 2 * keys_.width, [&](int token) {
      if (is_same_sequence(token, token + ring_.size())) return;
      float* piece = saved(token, step_.token_positions[token]);
      std::copy_n(gates_[token], keys_.width, std::copy_n(keys_[token], keys_.width, piece));
    });
  }

 private:
  static constexpr int kMostPooled = 512;

  bool is_same_sequence(int token, int other) const {
    return other >= 0 && other < step_.tokens() &&
           step_.token_seats[other] == step_.token_seats[token];
  }

  float* saved(int token, int position) const {
    return ring_.at(step_.token_seats[token], position % ring_.size());
  }

  void pool(int token) const {
    const int position = step_.token_positions[token], positions = position + 1 - first_;
    const int group = bias_.rows;
    if (positions <= 0 || positions % group) return void(std::fill_n(out_[token], out_.width, 0.f));
    PooledKey listed[kMostPooled];
    int count = 0;
    for (int back = std::min(reach_, positions) - 1; back >= 0; back--) {
      const bool in_step = is_same_sequence(token, token - back);
      const float* key = in_step ? keys_[token - back] : saved(token, position - back);
      const float* gates = in_step ? gates_[token - back] : key + keys_.width;
      const int column = back < group ? keys_.width - out_.width : 0;
      listed[count++] = {key + column, gates + column, bias_[group - 1 - back % group] + column};
    }
    device_.kernels.pool_keys(listed, count, out_.width, out_[token]);
  }

  Device& device_;
  const StepBuffers& step_;
  Rows keys_, gates_, out_, bias_;
  int first_, reach_;  // `reach_` is the positions that one key pools.
  Pieces ring_;
};

void record_pool(Recording& to, const Arguments& given) { to.append(Pooling(to, given)); }

const Registration kLayerNorm("layer_norm", record_layer_norm);
const Registration kStoreKeys("store_keys", record_store_keys);
const Registration kPool("pool", record_pool);

}  // namespace
}  // namespace playhead
