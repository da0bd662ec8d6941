// The op vocabulary of graph/ops.py. Each function checks its shapes and appends one launch.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "matrix.h"
#include "recording.h"

namespace playhead {

// A module of the checkpoint, under the name that adapters know it by.
struct Module {
  std::string name;
  Matrix weight;
  Floats bias;  // Empty for none.
};

// One layer's part of every page, key head by key head.
struct LayerCache {
  Grid<uint8_t> pages;
  size_t offset;
  Dtype dtype;
  int heads;
  int dim;
  int value_dim = 0;  // As in HeadCache.
};

// Which keys a token sees, and how much they count.
struct AttentionWindow {
  float scale;
  int window, first_key;
};

struct Routing {
  int groups, kept_groups;
  bool sigmoid, normalises;
  float scale;
};

constexpr int kIdBase = 256;  // An expert's id is two digits, which any type of float holds.

void record_embed(Recording& to, const Module& table, Rows out);
void record_supply(Recording& to, Rows x, Rows out);
void record_take_rows(Recording& to, Rows x, Rows out);
void record_add(Recording& to, Rows a, Rows b, Rows out);
void record_gated(Recording& to, Rows gate, Rows up, bool gelu, Rows out);
void record_scale(Recording& to, Rows x, float factor, Rows out);
void record_split(Recording& to, Rows x, int heads, const std::vector<Rows>& outs);
void record_join(Recording& to, Rows a, Rows b, Rows out);
void record_rms_norm(Recording& to, Rows x, const std::string& module, Floats weight, float eps,
                     Rows out);
void record_angles(Recording& to, Rows frequencies, float scale, Rows out);
void record_rope(Recording& to, Rows x, Rows angles, int head_dim, bool interleaved, Rows out);
void record_recall(Recording& to, std::optional<Rows> x, Rows kept, Rows out);
void record_keep(Recording& to, Rows x, Rows kept);

// Several projections of one input, each to its own output; a residual needs just one. An
// output may be wider than its weight, to leave room for the tokens that adapters add.
void record_linear(Recording& to, Rows x, const std::vector<Module>& modules,
                   std::optional<Rows> residual, std::vector<Rows> outs);
void record_gated_linear(Recording& to, Rows x, const Module& gate, const Module& up, bool gelu,
                         Rows out);

void record_route(Recording& to, Rows logits, Floats bias, Routing how, Rows weights, Rows ids);
void record_grouped(Recording& to, Rows x, std::optional<Rows> ids, std::vector<Module> modules,
                    Rows out);
void record_combine(Recording& to, Rows x, Rows weights, Rows out);

// With a latent cache, `k` is the latent, `v` the rest of the key and `q_tail` the rest of the
// query.
void record_attention(Recording& to, Rows q, Rows k, Rows v, std::optional<Rows> q_tail,
                      LayerCache cache, AttentionWindow sight, Rows out);
void record_sample(Recording& to, Rows logits);

// Calls body(row) for each of `rows`, in tasks large enough to repay handing them to a thread.
template <class Body>
void each_row(Device& device, int rows, int floats_per_row, const Body& body) {
  constexpr int kFloatsPerTask = 8192;
  const int run = ceil_div(kFloatsPerTask, floats_per_row);
  device.pool.run(ceil_div(rows, run), [&](int task, int) {
    for (int row = task * run; row < std::min(rows, (task + 1) * run); row++) body(row);
  });
}

// `cost` is the work in a row, in floats streamed.
template <class Body>
void record_rows(Recording& to, int cost, Body body) {
  to.append([&device = to.device, cost, body](int rows) { each_row(device, rows, cost, body); });
}

}  // namespace playhead
