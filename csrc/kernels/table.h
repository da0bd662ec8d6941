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

constexpr int kBlockInputs = 32;  // Inputs that share one scale when they are rounded to int8.
constexpr int kMaxRank = 256;     // Of an adapter's low-rank update.

enum class Dtype { bfloat16, float16, float32, fp8, int8, int4, int5, int6, fp4, nl4 };

// How a quantised matrix holds its scales and minimums. All but the first are bytes.
enum class ScaleType { floats, int8, e4m3, e8m0 };

// What a row of inputs becomes before a matrix multiplies it.
enum class Inputs {
  floats,  // It stays as it is.
  blocks,  // InputBlocks, for a matrix of integers.
  // With these two the weights have a layout of their own, made from floats by `pack_compact`.
  bfloat16,  // For bfloat16 weights; see bfloat16.h.
  rotated,   // Integers with one scale, for int4, int8 or 16-bit weights; see rotated.h.
};

// A weight as panels of `KernelTable::panel` outputs. A panel holds, input by input, the weights of
// all its outputs, so lanes run over outputs and a panel is read as one stream. quantised.h has the
// layout of the types that come in groups.
struct PackedMatrix {
  void* data;
  Dtype dtype;
  int outputs;
  int inputs;

  int group;                  // Inputs that share a scale; 0 for plain floats.
  int depth;                  // Inputs as packed: padded, and perhaps in another order.
  bool has_zeros;             // Or every zero point is the middle of the range.
  bool wide_scales;           // Scales, or their factors, are float32 and not float16.
  const int32_t* order;       // The input at each packed place, or -1; null if they are in order.
  const float* input_scales;  // Multiply each input of a quantised matrix; null for none.
  Inputs takes = Inputs::floats;

  bool has_minimums = false;  // One for each group, which is added to its scaled numbers.
  ScaleType scale_type = ScaleType::floats;
  int span = 0;  // Inputs whose scales, if those are bytes, share a float factor; 0 for none.
};

constexpr int kCompactPadding = 64 + kMaxLanes;
constexpr int kMaxRotatedInputs = 1 << 16;  // A row is rotated on the stack, and summed in 32 bits.

// A row-major tensor of floats. It need not be aligned.
struct FloatSource {
  const uint8_t* data;
  Dtype dtype;
};

// A quantised tensor in any checkpoint's layout: the number for output n at packed place k starts
// at bit output_bits[n] + input_bits[k] of `data`.
struct QuantisedSource {
  const uint8_t* data;
  const int64_t *output_bits, *input_bits;
  const void* scales;    // [output][group]: floats, or the bytes of the matrix's ScaleType.
  const uint8_t* zeros;  // The same, or null.
  const void* minimums = nullptr;
  const float *factors = nullptr, *minimum_factors = nullptr;  // [output][span]
  const int64_t* high_bits = nullptr;  // Of int5 and int6: as input_bits, for all but the low four.
};

constexpr int kOffsetZero = 8;  // The commonest zero point, which so costs no multiplication.

// Consecutive inputs of one row, rounded for the integer kernels.
struct InputBlock {
  int8_t values[kBlockInputs];
  float scale;
  float offset;  // What a zero point of kOffsetZero adds: -kOffsetZero * sum(values) * scale.
  int32_t minus_sum, minus_half_sum;  // Of all the values, and of the first half of them.
};

struct ByteRange {
  const uint8_t* data;
  size_t size;
};

// Memory that is read soon after a product. One that is bound by arithmetic fetches it as it works.
struct Wanted {
  const ByteRange* ranges;
  int count;
};

// sums[row][0 .. panels * panel) = x[row] . matrix[the outputs of those panels]
struct Product {
  int first_panel, panels;
  const void* x;  // Rows in the form that the matrix takes.
  int rows;
  float* sums;
  int sums_stride;
  bool resume;  // Adds to what `sums` holds. For plain floats only.
  Wanted wanted = {};
};

// One key head's pages. A page holds values as [position][dim], then keys as [dim][position].
// A latent cache holds only keys, as [position][dim]: the first `value_dim` of each are its value.
struct HeadCache {
  void* data;
  Dtype dtype;
  int dim;
  size_t page_stride;  // In values.
  int value_dim;       // 0 unless it is latent.
  // FP8 holds keys and values over these. Attention reads it as a further 1 / kFloat8Factor of
  // that, and leaves it to its caller to scale the queries and the result.
  float key_scale = 1, value_scale = 1;
};

constexpr float kFloat8Factor = 256;

// One head's pages that are likely to be attended to next, and are fetched meanwhile.
struct UpcomingPages {
  const void* data;  // As in HeadCache.
  const int32_t* pages;
  int count;
};

// Queries of consecutive tokens that share a key head: `group` rows to a token, already scaled.
struct QueryTile {
  const float* queries;
  int rows;
  int group;
  int first_position;
  int window;  // Keys that a token sees, its own included; 0 for all.
  const int32_t* pages;
  int first_key;  // Those before it are never seen.
  // For each token, the keys after its own that it sees. Null for none.
  const int32_t* ahead = nullptr;
  UpcomingPages upcoming = {};
};

// Attention over some keys, before the division. Each row is `stride` floats: the weighted values,
// and in its last two places the largest score and the sum of the weights.
struct Partial {
  float* data;
  int stride;
};

struct AttentionKernels {
  // For a latent cache, `value` is the part of the key that is also the value, and `key` the rest.
  void (*store)(const HeadCache& cache, int slot, const float* key, const float* value);
  // Turns one query, in place, into the form that `attend` takes.
  void (*round_query)(float* query, int dim);
  // `scores` is scratch for kTileRows * kKeyBlock floats.
  void (*attend)(const HeadCache& cache, const QueryTile& tile, int block, Partial out,
                 float* scores);
};

// The widths of a head that attention in integers takes.
constexpr int kLeastIntegerDim = 8, kMostIntegerDim = 4096;

constexpr int kStreamLogits = 4;  // Of a hyper-connection, in one pass over the streams.

constexpr int kListedKeys = 21 * kTileRows;  // The most that one call of attend_listed takes.
constexpr int kValueStrip = 64;              // Its rows of results are padded to this.

// Keys that lie anywhere, each of them contiguous.
struct KeyList {
  const void* const* keys;
  int count;
  Dtype dtype;
  int item_bytes;
};

// One token's queries as [dim][stride], where zeros pad the heads to a multiple of kMaxLanes.
struct HeadQueries {
  const float* columns;
  int heads, dim, stride;
  bool is_paired;  // By pair_rows. The keys must then be bfloat16, and `dim` even.
};

// One position of a group that is pooled.
struct PooledKey {
  const float *key, *gates, *bias;
};

// One step of the op Elementwise.
struct Arithmetic {
  enum Kind {
    add,
    multiply,
    clamp,
    sigmoid,
    silu,
    gelu,
    exact_gelu,
    tanh,
    exp,
    softplus,
    sqrt,
    log,
    floor
  };

  Kind kind;
  float low, high;  // Of a clamp.
};

// Some channels of a depthwise convolution.
struct Filters {
  const float* weights;  // [tap][stride]
  const float* bias;     // Null for none.
  int taps, stride;
  bool silu;
};

constexpr int kScanTokens = 32;  // The most that one call of a scan takes.

// One value head's inputs at one position, as the model gives them.
struct ScanToken {
  const float *q, *k, *v;
  const float *a, *b;  // The gates. Mamba-2 has only the first, which is dt.
  float* out;          // Null if the result is not wanted.
  float* state;  // Where the state after this token goes. It may be where the one before it is.
};

// One head's weights in the delta rule.
struct DeltaHead {
  float a_log;
  const float* dt_bias;
  bool by_channel;  // Whether `dt_bias` and `a` have a number for each channel of the key, or one.
  bool is_bounded;
  float lower_bound;
};

// One head's weights in Mamba-2.
struct MambaHead {
  float a_log, dt_bias, skip;
  float least_step, most_step;
};

// Consecutive tokens of one value head. A state is `key_dim` times `value_dim` floats, the latter
// padded to kMaxLanes, in an order that is the kernel's own.
struct ScanRun {
  int key_dim, value_dim;
  int first_column, end_column;  // Of the values. Whole strips, but for the head's last.
  const float* state;            // Before the first token.
  const ScanToken* tokens;
  int count;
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
  const int32_t* mask;  // A bit for each id that may be drawn; null for all.
  // Whether a drawn token's logprobs are of the distribution that it was drawn from.
  bool processed = false;
  const int32_t* listed_ids = nullptr;  // Ids whose logprobs are wanted, however unlikely.
  float* listed_logprobs = nullptr;
  int listed_count = 0;
  int32_t* rank = nullptr;  // For the target's place among all ids, from 1, if that is wanted.
};

struct Sampled {
  int32_t token;
  float logprob;  // NaN when the logits were not finite, or the mask left none.
};

struct KernelTable {
  const char* name;
  int panel;
  int strip;  // Columns of a recurrent state that are stored together. A multiple of kMaxLanes.
  // The types for which it has dot-product instructions. It can run the others too, but slowly.
  bool dots_bfloat16, dots_shorts, dots_bytes;

  size_t (*panel_bytes)(const PackedMatrix& matrix);
  void (*pack_panel)(const void* row_major, const PackedMatrix& matrix, int panel);
  void (*pack_quantised_panel)(const QuantisedSource& from, const PackedMatrix& matrix, int panel);
  // Packs the panels from `first` to `end`. `scratch` holds a panel of rows, each of the inputs
  // and kCompactPadding floats.
  void (*pack_compact)(const FloatSource& from, const PackedMatrix& matrix, int first, int end,
                       float* scratch);
  void (*unpack_row)(const PackedMatrix& matrix, int row, float* out);
  void (*matmul)(const PackedMatrix& matrix, const Product& product);

  // The room that a row takes in the form that the matrix takes; 0 if that is floats.
  size_t (*rounded_floats)(const PackedMatrix& matrix);
  // Turns one row of floats into that form.
  void (*round_inputs)(const PackedMatrix& matrix, const float* x, void* out);
  // Rounds `blocks` runs of kBlockInputs weights to unsigned numbers, with a scale for each run.
  void (*round_weights)(const float* weights, int blocks, int bits, uint8_t* values, float* scales);
  void (*widen)(const void* from, Dtype dtype, int count, float* out);

  // out[row][i] = scale * x[row] . down[i], where `down` is `rank` float16 rows of `inputs`.
  void (*shrink)(const uint16_t* down, int rank, int inputs, float scale, const float* x, int rows,
                 float* out);
  float (*dot)(const float* a, const float* b, int count);

  void (*add)(const float* a, const float* b, float* out, int count);
  void (*multiply)(const float* a, const float* b, float* out, int count);
  void (*silu_gate)(const float* gate, const float* up, float limit, float* out, int count);
  void (*gelu_gate)(const float* gate, const float* up, float limit, float* out, int count);
  // Only `add` and `multiply` read `b`.
  void (*elementwise)(const Arithmetic& step, const float* a, const float* b, float* out,
                      int count);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int count);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, float* out,
                     int count);
  void (*rotate)(const float* x, const float* cos_sin, float* out, int dim);
  // out[row * stride + i] = x[row] . weights[i], for up to kStreamLogits weights of `width`.
  void (*stream_logits)(const float* x, int rows, const float* weights, int count, int width,
                        float* out, int stride);
  void (*weighted_sum)(const float* const* terms, const float* factors, int count, float* out,
                       int width);

  // The last two are by dot products, for a 16-bit cache with an even `dim` and no latent. Its
  // pages then have a layout of their own; see paired_attention.h.
  AttentionKernels in_floats, in_bfloat16, in_integers;
  void (*merge_partial)(Partial total, Partial next, int rows, int dim);

  // Only FP8 is divided by its scale.
  void (*store_key)(const float* from, int count, float scale, Dtype dtype, void* to);
  void (*pool_keys)(const PooledKey* group, int count, int width, float* out);
  // Rounds to bfloat16, and puts rows 2i and 2i + 1 into the halves of row i.
  void (*pair_rows)(float* rows, int count, int stride);
  // Each key's sum over heads of weight * relu(query . key). `weights` is padded as the heads are,
  // and `scratch` holds kTileRows rows of dim + kMaxLanes.
  void (*score_index)(const HeadQueries& q, const float* weights, const KeyList& keys,
                      float* scores, float* scratch);
  // Gives a row for each head. `scratch` holds that much too, and kListedKeys rows of
  // q.stride + kValueStrip.
  void (*attend_listed)(const HeadQueries& q, const KeyList& keys, int value_dim, Partial out,
                        float* scratch);

  // `rows` has the inputs that each tap takes.
  void (*convolve)(const Filters& filters, const float* const* rows, float* out, int count);
  // `scratch` holds 4 * kScanTokens keys.
  void (*delta_rule)(const DeltaHead& head, const ScanRun& run, float* scratch);
  void (*mamba2)(const MambaHead& head, const ScanRun& run);

  // `scratch` holds two rows of logits, each padded to kMaxLanes.
  Sampled (*sample)(const SampleRow& row, float* scratch);

  // For measuring the machine. The first returns a checksum, the others their operations.
  float (*read_only)(const void* data, size_t bytes);
  double (*multiply_only)(int rounds, float* two_floats);
  double (*dot_only)(int rounds, float* two_floats);
  double (*bfloat16_only)(int rounds, float* two_floats);
  double (*shorts_only)(int rounds, float* two_floats);
};

}  // namespace playhead
