// The last op of the head: scores or draws a token for each row.
#include "ops/noise.h"
#include "ops/ops.h"

namespace playhead {
namespace {

SampleRow describe(const Recording& of, Rows logits, int row) {
  const StepBuffers& step = of.step;
  const int token = step.row_tokens[row];
  const int seat = step.token_seats[token], position = step.token_positions[token];
  const bool is_ranked = step.is_scored(token) && step.prompt_top_count[seat] >= 0;
  return {.logits = logits[row],
          .vocab = of.adapters.vocabs()[of.adapter_slot(row)],
          .target = step.is_scored(token) ? step.history[seat][position + 1] : -1,
          .temperature = step.temperature[seat],
          .top_p = step.top_p[seat],
          .min_p = step.min_p[seat],
          .top_k = step.top_k[seat],
          .presence_penalty = step.presence_penalty[seat],
          .frequency_penalty = step.frequency_penalty[seat],
          .repetition_penalty = step.repetition_penalty[seat],
          .history = step.history[seat],
          .length = position + 1,
          .prompt_length = step.prompt_length[seat],
          .bias_ids = step.bias_ids[seat],
          .bias_values = step.bias_values[seat],
          .bias_count = step.bias_count[seat],
          .noise_key = noise_key(step.seed[seat], position),
          .top_count = is_ranked ? step.prompt_top_count[seat] : step.top_count[seat],
          .top_ids = step.top_ids[row],
          .top_logprobs = step.top_logprobs[row],
          .mask = step.row_masks[row] ? step.masks[step.row_masks[row] - 1] : nullptr,
          .processed = step.processed[seat] != 0,
          .listed_ids = step.listed_ids[seat],
          .listed_logprobs = step.listed_logprobs[row],
          .listed_count = step.listed_count[seat],
          .rank = is_ranked ? &step.ranks[row] : nullptr};
}

void record_sample(Recording& to, const Arguments& given) {
  const Rows logits = given.input(0);
  require(to.part == Part::head, "it belongs to the head");
  to.expect(logits, to.adapters.largest_vocab, "the logits do not match the vocabulary");
  const auto launch = [logits, &to, &device = to.device, &step = to.step](int rows) {
    device.pool.run(rows, [&](int row, int thread) {
      step.ranks[row] = 0;
      const Sampled sampled =
          device.kernels.sample(describe(to, logits, row), device.scratch(thread));
      step.sampled_ids[row] = sampled.token;
      step.sampled_logprobs[row] = sampled.logprob;
    });
    // Only now, because the rows that check one draft read each other's places in the history.
    for (int row = 0; row < rows; row++) {
      const int token = step.row_tokens[row], next = step.token_positions[token] + 1;
      if (!step.is_scored(token)) {
        step.history[step.token_seats[token]][next] = step.sampled_ids[row];
      }
    }
  };
  to.append(launch, 2 * size_t(round_up(logits.width, kMaxLanes)));
}

const Registration kSample("sample", record_sample);

}  // namespace
}  // namespace playhead
