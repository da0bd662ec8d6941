#include "self_check.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "matrix.h"

namespace playhead {
namespace {

// No tile divides these.
constexpr int kOutputs = 133, kInputs = 75, kDepth = 96, kHeadDim = 42;

// From -1 to 1, in steps that bfloat16 holds exactly, and the same on every platform.
std::vector<float> noise(size_t count, uint32_t seed) {
  std::vector<float> values(count);
  for (float& value : values)
    value = float(int((seed = seed * 1664525 + 1013904223) >> 24) - 128) / 128;
  return values;
}

uint16_t half_bits(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return x == 0 ? 0 : uint16_t((bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13);
}

class Observer {
 public:
  Observer(const KernelTable& table, int rows)
      : kernels_(table), rows_(rows), x_(noise(size_t(rows) * kInputs, 1)) {}

  Observations run() {
    for (Dtype dtype : {Dtype::bfloat16, Dtype::float16, Dtype::float32}) floats(dtype);
    quantised(Dtype::fp8, false);
    for (Dtype dtype : {Dtype::int4, Dtype::int8}) {
      for (bool elaborate : {false, true}) quantised(dtype, elaborate);
      rounding(dtype == Dtype::int4 ? 4 : 8);
    }
    coded(Dtype::int4, kBlockInputs, ScaleType::int8, true);
    coded(Dtype::int5, kBlockInputs, ScaleType::floats, false);
    coded(Dtype::int5, kBlockInputs, ScaleType::floats, true);
    coded(Dtype::int6, kBlockInputs / 2, ScaleType::int8, false);
    coded(Dtype::nl4, kBlockInputs, ScaleType::floats, false);
    coded(Dtype::fp4, kBlockInputs, ScaleType::e8m0, false);
    coded(Dtype::fp4, kBlockInputs / 2, ScaleType::e4m3, false);
    compact(Dtype::bfloat16, Inputs::bfloat16, "bfloat16 matmul");
    for (Dtype dtype : {Dtype::bfloat16, Dtype::int8, Dtype::int4}) {
      compact(dtype, Inputs::rotated, "rotated matmul");
    }
    rowwise();
    for (Dtype dtype : {Dtype::bfloat16, Dtype::float16, Dtype::float32, Dtype::fp8}) {
      for (int value_dim : {0, kHeadDim - 6}) attention(kernels_.in_floats, dtype, value_dim, 0);
    }
    attention(kernels_.in_bfloat16, Dtype::bfloat16, 0, 8);
    attention(kernels_.in_integers, Dtype::float16, 0, 1);
    for (Dtype dtype : {Dtype::bfloat16, Dtype::float16, Dtype::float32, Dtype::fp8}) {
      listed_keys(dtype, false);
    }
    listed_keys(Dtype::bfloat16, true);
    pooling();
    convolution();
    for (int value_dim : {kHeadDim, kInputs}) scans(value_dim);
    sampling();
    return std::move(seen_);
  }

 private:
  float* note(const char* kernel, size_t count) {
    seen_.push_back({kernel, std::vector<float>(count)});
    return seen_.back().values.data();
  }

  template <class Pack>
  void multiply(PackedMatrix matrix, const Pack& pack) {
    const int panels = ceil_div(kOutputs, kernels_.panel), width = panels * kernels_.panel;
    std::vector<float> storage(panels * kernels_.panel_bytes(matrix) / 4), sums(rows_ * width);
    matrix.data = storage.data();
    for (int panel = 0; panel < panels; panel++) pack(matrix, panel);
    kernels_.unpack_row(matrix, kOutputs - 2, note("unpack_row", kInputs));

    constexpr int kBlocks = kDepth / kBlockInputs;
    std::vector<InputBlock> rounded(rows_ * kBlocks);
    const void* x = x_.data();
    for (int row = 0; matrix.takes != Inputs::floats && row < rows_; row++) {
      kernels_.round_inputs(matrix, &x_[row * kInputs], &rounded[row * kBlocks]);
      x = rounded.data();
    }
    kernels_.matmul(matrix, {0, panels, x, rows_, sums.data(), width, false});
    float* out =
        note(matrix.takes == Inputs::blocks ? "integer matmul" : "matmul", rows_ * kOutputs);
    for (int row = 0; row < rows_; row++)
      std::copy_n(&sums[row * width], kOutputs, out + row * kOutputs);
  }

  void floats(Dtype dtype) {
    const std::vector<float> weights = noise(kOutputs * kInputs, 2);
    std::vector<uint16_t> narrow;
    for (float w : weights) {
      narrow.push_back(dtype == Dtype::float16 ? half_bits(w) : std::bit_cast<uint32_t>(w) >> 16);
    }
    const void* tensor =
        dtype == Dtype::float32 ? static_cast<const void*>(weights.data()) : narrow.data();
    multiply(
        {nullptr, dtype, kOutputs, kInputs, 0, kInputs, false, false, nullptr, nullptr},
        [&](const PackedMatrix& matrix, int panel) { kernels_.pack_panel(tensor, matrix, panel); });
    kernels_.widen(tensor, dtype, kInputs, note("widen", kInputs));
    if (dtype != Dtype::float16) return;
    constexpr int kRank = 7;
    kernels_.shrink(narrow.data(), kRank, kInputs, 0.5f, x_.data(), rows_,
                    note("shrink", rows_ * kRank));
  }

  // An elaborate one has zero points, wide scales, another order and a scale for each input.
  void quantised(Dtype dtype, bool elaborate) {
    constexpr int kGroup = 64, kGroups = 2;
    const int depth = is_integer(dtype) ? kDepth : kInputs;
    std::vector<uint8_t> numbers;
    for (float x : noise(kOutputs * kDepth, 3)) {
      numbers.push_back(int(x * 128) & (dtype == Dtype::fp8    ? 0xbf
                                        : dtype == Dtype::int4 ? 15
                                                               : 255));
    }
    std::vector<int64_t> output_bits, input_bits;
    std::vector<int32_t> order;
    for (int n = 0; n < kOutputs; n++) output_bits.push_back(8 * kDepth * n);
    for (int k = 0; k < kDepth; k++) {
      input_bits.push_back(8 * k);
      order.push_back(kDepth - 1 - k < kInputs ? kDepth - 1 - k : -1);
    }
    const std::vector<float> scales = noise(kOutputs * kGroups, 4);
    const QuantisedSource source{numbers.data(), output_bits.data(), input_bits.data(),
                                 scales.data(), &numbers[7]};
    multiply({nullptr, dtype, kOutputs, kInputs, kGroup, depth, elaborate, elaborate,
              elaborate ? order.data() : nullptr, elaborate ? scales.data() : nullptr,
              is_integer(dtype) ? Inputs::blocks : Inputs::floats},
             [&](const PackedMatrix& matrix, int panel) {
               kernels_.pack_quantised_panel(source, matrix, panel);
             });
  }

  // The types of MXFP4, NVFP4 and GGUF, by rounded inputs and by floats.
  void coded(Dtype dtype, int group, ScaleType scale_type, bool has_minimums) {
    std::vector<uint8_t> numbers, codes;
    for (float x : noise(kOutputs * kDepth, 12)) numbers.push_back(int(x * 128));
    for (uint8_t number : numbers) {
      codes.push_back(scale_type == ScaleType::e8m0 ? 124 + number % 4 : number & 0xbf);
    }
    std::vector<int64_t> output_bits, input_bits, high_bits;
    for (int n = 0; n < kOutputs; n++) output_bits.push_back(8 * kDepth * n);
    for (int k = 0; k < kDepth; k++) {
      input_bits.push_back(4 * k);
      high_bits.push_back(4 * kDepth + 2 * k);
    }
    const std::vector<float> floats = noise(kOutputs * kDepth, 13);
    const bool is_plain = scale_type == ScaleType::floats;
    const auto grid = [&](int start) {
      return is_plain ? static_cast<const void*>(&floats[start]) : &codes[start];
    };
    const QuantisedSource source{
        numbers.data(), output_bits.data(), input_bits.data(), grid(0),         nullptr,
        grid(9),        &floats[3],         &floats[5],        high_bits.data()};
    PackedMatrix matrix{nullptr, dtype, kOutputs, kInputs, group,
                        kDepth,  false, false,    nullptr, nullptr};
    matrix.has_minimums = has_minimums;
    matrix.scale_type = scale_type;
    matrix.span = is_plain || scale_type == ScaleType::e8m0 ? 0 : 2 * kBlockInputs;
    for (Inputs takes : {Inputs::blocks, Inputs::floats}) {
      matrix.takes = takes;
      multiply(matrix, [&](const PackedMatrix& packed, int panel) {
        kernels_.pack_quantised_panel(source, packed, panel);
      });
    }
  }

  // Its rows take more than one run of steps, and two windows of the rotation. Some weights are 0,
  // which is too small to be packed.
  void compact(Dtype dtype, Inputs takes, const char* kernel) {
    constexpr int kWide = 405, kNarrow = 83;
    std::vector<uint16_t> weights;
    for (float w : noise(kNarrow * kWide, 2)) weights.push_back(std::bit_cast<uint32_t>(w) >> 16);
    std::vector<float> x = noise(size_t(rows_) * kWide, 1), scales = noise(kWide, 4);
    for (float& value : x) value *= 1.3f;
    for (float& scale : scales) scale += 2;
    PackedMatrix matrix{nullptr, dtype, kNarrow, kWide, 0, kWide, false, false, nullptr, nullptr};
    matrix.takes = takes;
    if (dtype == Dtype::int4) matrix.input_scales = scales.data();

    const int panels = ceil_div(kNarrow, kernels_.panel), width = panels * kernels_.panel;
    const size_t stride = kernels_.rounded_floats(matrix);
    std::vector<float> storage(panels * kernels_.panel_bytes(matrix) / 4), sums(rows_ * width);
    std::vector<float> scratch(kernels_.panel * (kWide + kCompactPadding)), rounded(rows_ * stride);
    matrix.data = storage.data();
    const FloatSource source{reinterpret_cast<const uint8_t*>(weights.data()), Dtype::bfloat16};
    kernels_.pack_compact(source, matrix, 0, 1, scratch.data());
    kernels_.pack_compact(source, matrix, 1, panels, scratch.data());
    kernels_.unpack_row(matrix, kNarrow - 2, note("unpack_row", kWide));
    for (int row = 0; row < rows_; row++) {
      kernels_.round_inputs(matrix, &x[row * kWide], &rounded[row * stride]);
    }
    kernels_.matmul(matrix, {0, panels, rounded.data(), rows_, sums.data(), width, false});
    float* out = note(kernel, rows_ * kNarrow);
    for (int row = 0; row < rows_; row++) {
      std::copy_n(&sums[row * width], kNarrow, out + row * kNarrow);
    }
  }

  // Tables may break a tie between scales differently, so only the error's size is compared.
  void rounding(int bits) {
    constexpr int kBlocks = 19;
    const std::vector<float> weights = noise(kBlocks * kBlockInputs, 5);
    uint8_t values[kBlocks * kBlockInputs];
    float scales[kBlocks], squares = 0;
    kernels_.round_weights(weights.data(), kBlocks, bits, values, scales);
    for (size_t i = 0; i < weights.size(); i++) {
      const float error = (values[i] - (1 << (bits - 1))) * scales[i / kBlockInputs] - weights[i];
      squares += error * error;
    }
    *note("round_weights", 1) = 1 + squares / weights.size();
  }

  void rowwise() {
    const std::vector<float> other = noise(kInputs, 6);
    const float *a = x_.data(), *b = other.data();
    *note("dot", 1) = kernels_.dot(a, b, kInputs);
    kernels_.add(a, b, note("add", kInputs), kInputs);
    kernels_.multiply(a, b, note("multiply", kInputs), kInputs);
    kernels_.silu_gate(a, b, 0.75f, note("silu_gate", kInputs), kInputs);
    kernels_.gelu_gate(a, b, 0.75f, note("gelu_gate", kInputs), kInputs);
    std::vector<float> positive;
    for (float x : other) positive.push_back(3 * x + 3.5f);
    for (int i = 0; i <= Arithmetic::floor; i++) {
      const Arithmetic step{Arithmetic::Kind(i), -0.5f, 0.25f};
      const bool needs_positive = step.kind == Arithmetic::sqrt || step.kind == Arithmetic::log;
      kernels_.elementwise(step, needs_positive ? positive.data() : a, b,
                           note("elementwise", kInputs), kInputs);
    }
    kernels_.rms_norm(a, b, 1e-5f, note("rms_norm", kInputs), kInputs);
    kernels_.layer_norm(a, b, positive.data(), 1e-5f, note("layer_norm", kInputs), kInputs);
    kernels_.rotate(a, b, note("rotate", kHeadDim), kHeadDim);
    const std::vector<float> three = noise(3 * kInputs, 7);
    kernels_.stream_logits(a, rows_, three.data(), 3, kInputs, note("stream_logits", 3 * rows_), 3);
    const float* terms[] = {a, b, three.data()};
    kernels_.weighted_sum(terms, b, 3, note("weighted_sum", kInputs), kInputs);
  }

  // `offset` widens the tolerance, for kernels in which a weight may round either way.
  void attention(AttentionKernels kernels, Dtype dtype, int value_dim, float offset) {
    const auto [store, round_query, attend] = kernels;
    constexpr int kFirst = kKeyBlock + 9, kPositions = kFirst + kMostObservedRows;
    constexpr int kPages = kPositions / kPageSize + 1, kPage = 2 * kPageSize * kHeadDim;
    constexpr int kStride = (kHeadDim / kMaxLanes + 2) * kMaxLanes;
    std::vector<float> storage(kPages * kPage), scores(kTileRows * kKeyBlock);
    std::vector<int32_t> pages(kPages);
    std::iota(pages.rbegin(), pages.rend(), 0);
    const HeadCache cache{storage.data(), dtype, kHeadDim, kPage, value_dim, 0.01f, 0.02f};
    const int width = value_dim ? value_dim : kHeadDim;
    std::vector<float> past = noise((kPositions + 1) * kHeadDim, 7);
    for (float& x : past) x *= 1.3f;  // So that a 16-bit cache has to round them.
    for (int i = 0; i < kPositions; i++) {
      store(cache, pages[i / kPageSize] * kPageSize + i % kPageSize, &past[i * kHeadDim],
            &past[i * kHeadDim + 11]);
    }
    std::vector<float> total(rows_ * kStride), next(rows_ * kStride);
    // Rows 2 to 8 look both ways, however many of them the tile has.
    const std::array<int32_t, kMostObservedRows> ahead{0, 0, 6, 5, 4, 3, 2, 1};
    std::vector<float> queries = x_;
    for (int row = 0; row < rows_; row++) round_query(&queries[row * kHeadDim], kHeadDim);
    const QueryTile tile{queries.data(), rows_, 1, kFirst, 100, pages.data(), 1, ahead.data()};
    attend(cache, tile, 0, {total.data(), kStride}, scores.data());
    attend(cache, tile, 1, {next.data(), kStride}, scores.data());
    kernels_.merge_partial({total.data(), kStride}, {next.data(), kStride}, rows_, width);
    float* out = note("attention", rows_ * width);
    for (const float* row = total.data(); row < total.data() + total.size(); row += kStride) {
      for (int d = 0; d < width; d++) *out++ = row[d] / row[kStride - 1] + offset;
    }
  }

  // Seven vectors of AVX-512's heads take every width of tile.
  void listed_keys(Dtype dtype, bool paired) {
    constexpr int kHeads = 100, kPadded = 112, kKeys = 23, kDim = kInputs + 1, kValues = kDim - 6;
    constexpr int kStride = 2 * kValueStrip + kMaxLanes;
    std::vector<float> columns = noise((kDim + 1) * kPadded, 12);
    for (size_t i = 0; i < columns.size(); i++) columns[i] *= i % kPadded < kHeads ? 0.3f : 0;
    std::vector<float> past = noise(kKeys * kDim, 13), stored(past.size());
    for (float& x : past) x *= 1.3f;  // So that a narrow cache has to round them.
    if (paired) {  // Scores take few values, so that no weight lies where tables could round apart.
      for (float& x : columns) x = std::round(x * 4) / 2;
      for (float& x : past) x = std::round(x) / 2;
      kernels_.pair_rows(columns.data(), kDim, kPadded);
    }
    const void* listed[kKeys];
    for (int i = 0; i < kKeys; i++) {
      kernels_.store_key(&past[i * kDim], kDim, 0.5f, dtype, &stored[i * kDim]);
      listed[i * 7 % kKeys] = &stored[i * kDim];
    }
    const HeadQueries q{columns.data(), kHeads, kDim, kPadded, paired};
    const KeyList keys{listed, kKeys, dtype, int(dtype_bytes(dtype))};
    std::vector<float> scratch(kListedKeys * (kPadded + kValueStrip + kDim));
    std::vector<float> total(kHeads * kStride);
    kernels_.score_index(q, &columns[kDim * kPadded], keys, note("score_index", kKeys),
                         scratch.data());
    kernels_.attend_listed(q, keys, kValues, {total.data(), kStride}, scratch.data());
    float* out = note("attend_listed", kHeads * kValues);
    for (const float* row = total.data(); row < total.data() + total.size(); row += kStride) {
      for (int d = 0; d < kValues; d++) *out++ = row[d] / row[kStride - 1];
    }
  }

  void pooling() {
    const std::vector<float> x = noise(5 * kInputs, 14);
    const auto row = [&](int i) { return &x[i * kInputs]; };
    const PooledKey group[] = {
        {row(0), row(1), row(2)}, {row(3), row(4), row(0)}, {row(1), row(2), row(3)}};
    kernels_.pool_keys(group, 3, kInputs, note("pool_keys", kInputs));
  }

  void convolution() {
    constexpr int kTaps = 4;
    const std::vector<float> weights = noise((kTaps + 1) * kInputs, 9);
    const std::vector<float> x = noise((kTaps - 1 + rows_) * kInputs, 10);
    float* out = note("convolve", rows_ * kInputs);
    for (int row = 0; row < rows_; row++) {
      const float* inputs[kTaps];
      for (int tap = 0; tap < kTaps; tap++) inputs[tap] = &x[(row + tap) * kInputs];
      const float* bias = row % 3 ? &weights[kTaps * kInputs] : nullptr;
      kernels_.convolve({weights.data(), bias, kTaps, kInputs, row % 2 == 0}, inputs,
                        out + row * kInputs, kInputs);
    }
  }

  void scans(int value_dim) {
    const std::vector<float> dt_bias = noise(kHeadDim, 12);
    std::vector<float> scratch(4 * kScanTokens * kHeadDim);
    for (bool by_channel : {false, true}) {
      scan("delta_rule", value_dim, [&](const ScanRun& run) {
        const DeltaHead head{-2.f, dt_bias.data(), by_channel, by_channel, -1.f};
        kernels_.delta_rule(head, run, scratch.data());
      });
    }
    scan("mamba2", value_dim,
         [&](const ScanRun& run) { kernels_.mamba2({-1.f, -2.f, 0.7f, 0.02f, 0.5f}, run); });
  }

  // Each table orders a state in its own way, so it is seen only through later tokens. The tokens
  // come in two calls, whose cut moves with the rows, and the last one leaves the state as it is.
  template <class Kernel>
  void scan(const char* name, int value_dim, const Kernel& kernel) {
    constexpr int kEarlier = 3;
    const int count = kEarlier + rows_, floats = kHeadDim * round_up(value_dim, kMaxLanes);
    const std::vector<float> x = noise((count + 1) * kInputs, 11);
    std::vector<float> gates = x, stored(floats), ahead(floats);
    for (float& gate : gates) gate *= 5;
    float* out = note(name, rows_ * value_dim);
    std::vector<ScanToken> tokens;
    for (int t = 0; t < count; t++) {
      const float *row = &x[t * kInputs], *gate = &gates[t * kInputs];
      tokens.push_back({row, row + 9, row + 30, gate + 1, gate,
                        t < kEarlier ? nullptr : out + (t - kEarlier) * value_dim,
                        t + 1 < count ? stored.data() : ahead.data()});
    }
    for (const auto& [first, end] : {std::pair(0, count / 2), std::pair(count / 2, count)}) {
      kernel({kHeadDim, value_dim, 0, value_dim, stored.data(), &tokens[first], end - first});
    }
  }

  void sampling() {
    constexpr int kVocab = 333, kTop = 3;
    const std::vector<float> logits = noise(kVocab + kMaxLanes, 8);
    std::vector<float> scratch(2 * (kVocab + kMaxLanes));
    const int32_t history[] = {5, 77, 77, 200};
    int32_t mask[kVocab / 32 + 1];
    for (int i = 0; i <= kVocab / 32; i++) mask[i] = int32_t(0x9e3779b9u * (i + 1));
    float* out = note("sample", rows_ * (2 + kTop));
    for (int row = 0; row < rows_; row++, out += 2 + kTop) {
      int32_t top_ids[kTop];
      const Sampled drawn = kernels_.sample({logits.data(),
                                             kVocab,
                                             -1,
                                             0.3f * ((row + 1) % 4),
                                             row % 2 ? 1 : 0.9f,
                                             0.05f,
                                             row % 3 * 40,
                                             0.2f,
                                             0.1f,
                                             1.2f,
                                             history,
                                             4,
                                             1,
                                             history,
                                             logits.data(),
                                             2,
                                             uint64_t(row) * 0x9e3779b97f4a7c15,
                                             kTop,
                                             top_ids,
                                             out + 2,
                                             row % 2 ? nullptr : mask},
                                            scratch.data());
      out[0] = drawn.token / 32.f;
      out[1] = drawn.logprob;
    }
  }

  const KernelTable& kernels_;
  const int rows_;
  const std::vector<float> x_;
  Observations seen_;
};

}  // namespace

Observations observe(const KernelTable& table, int rows) {
  const FlushSubnormals flush;
  return Observer(table, rows).run();
}

std::string first_difference(const Observations& found, const Observations& expected) {
  for (size_t i = 0; i < expected.size(); i++) {
    float largest = 0;
    for (float value : expected[i].values) largest = std::max(largest, std::abs(value));
    const auto close = [&](float a, float b) { return std::abs(a - b) <= 1e-4f * largest; };
    if (!std::ranges::equal(found[i].values, expected[i].values, close)) return expected[i].kernel;
  }
  return {};
}

std::string self_check(const KernelTable& table) {
  const KernelTable& baseline = *runnable_tables().back();
  for (int rows : {1, 11}) {
    const std::string kernel = first_difference(observe(table, rows), observe(baseline, rows));
    if (!kernel.empty()) return kernel;
  }
  return {};
}

}  // namespace playhead
