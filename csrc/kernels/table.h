// What the ops may ask of an instruction set. Plain data only: this header is compiled with every
// set's flags, and an inline function here could reach a CPU that cannot run it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace playhead {

constexpr int kPageSize = 16;   // Positions in a cache page.
constexpr int kKeyBlock = 256;  // Attention splits keys at multiples of this absolute position.
constexpr int kTileRows = 6;    // Rows that share each load; see kAccumulators in simd.h.
constexpr int kMaxLanes = 16;   // Scratch rows are padded to this, so kernels store whole vectors.

enum class Dtype { bfloat16, float16, float32 };

// A weight as panels of `KernelTable::panel` outputs. A panel holds, input by input, the weights of
// all its outputs, so lanes run over outputs and a panel is read as one stream.
struct PackedMatrix {
  void* data;
  Dtype dtype;
  int outputs;
  int inputs;
};

// One key head's pages. A page holds values as [position][dim], then keys as [dim][position].
struct HeadCache {
  void* data;
  Dtype dtype;
  int dim;
};

// Queries of consecutive tokens that share a key head: `group` rows to a token, already scaled.
struct QueryTile {
  const float* queries;
  int rows;
  int group;
  int first_position;
  int window;  // Keys that a token sees, its own included; 0 for all.
  const int32_t* pages;
};

// Attention over some keys, before the division. Each row is `stride` floats: the weighted values,
// and in its last two places the largest score and the sum of the weights.
struct Partial {
  float* data;
  int stride;
};

struct SampleRow {
  const float* logits;
  int vocab;
  int target;  // The token to score, or -1 to draw one.
  float temperature, top_p, min_p;
  int top_k;
  float presence_penalty, frequency_penalty, repetition_penalty;
  const int32_t* history;  // The `length` tokens so far, of which `prompt_length` were given.
  int length, prompt_length;
  const int32_t* bias_ids;
  const float* bias_values;
  int bias_count;
  uint64_t noise_key;
  int top_count;
  int32_t* top_ids;
  float* top_logprobs;
};

struct Sampled {
  int32_t token;
  float logprob;  // NaN when the logits were not finite.
};

struct KernelTable {
  const char* name;
  int panel;

  void (*pack_panel)(const void* row_major, const PackedMatrix& matrix, int panel);
  void (*unpack_row)(const PackedMatrix& matrix, int row, float* out);
  // sums[row][0 .. panels * panel) = x[row] . matrix[outputs of those panels]
  void (*matmul)(const PackedMatrix& matrix, int first_panel, int panels, const float* x, int rows,
                 float* sums, int sums_stride);

  void (*add)(const float* a, const float* b, float* out, int count);
  void (*silu_gate)(const float* gate, const float* up, float* out, int count);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int count);
  void (*rotate)(const float* x, const float* cos_sin, float* out, int dim);

  void (*store_key_value)(const HeadCache& cache, int slot, const float* key, const float* value);
  // `scores` is scratch for kTileRows * kKeyBlock floats.
  void (*attend_block)(const HeadCache& cache, const QueryTile& tile, int block, Partial out,
                       float* scores);
  void (*merge_partial)(Partial total, Partial next, int rows, int dim);

  // `scratch` holds two rows of logits, each padded to kMaxLanes.
  Sampled (*sample)(const SampleRow& row, float* scratch);

  // For measuring the machine. The first returns a checksum, the second its count of operations.
  float (*read_only)(const void* data, size_t bytes);
  double (*multiply_only)(int rounds, float* two_floats);
};

}  // namespace playhead
