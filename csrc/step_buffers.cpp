#include "step_buffers.h"

#include "kernels/table.h"

namespace playhead {
namespace {

bool below(int64_t index, int64_t size) { return index >= 0 && index < size; }

template <class... Spans>
bool all_sized(size_t size, const Spans&... spans) {
  return ((spans.size() == size) && ...);
}

}  // namespace

void StepBuffers::check_shapes() const {
  const int seats = history.rows;
  require(pages > 0 && below(pages, INT32_MAX / kPageSize) && counts.size() == 3 &&
              !sequence_offsets.empty() && seats > 0 && page_table.rows >= seats &&
              below(context(), 1 << 30),
          "step buffers: a size is out of range");
  require(all_sized(token_positions.size(), token_seats, token_ahead, token_supplies) &&
              slots_in(0).size() >= token_positions.size() && rope_offsets.rows == max_tokens(),
          "step buffers: the token arrays differ in length");
  require(all_sized(row_tokens.size(), row_masks, sampled_ids, sampled_logprobs) &&
              top_ids.rows == max_rows() && top_logprobs.rows == max_rows() &&
              top_ids.width == top_logprobs.width,
          "step buffers: the row arrays differ in shape");
  require(all_sized(seats, adapter_slot, bias_count, prompt_length, long_rope, top_k, top_count,
                    temperature, top_p, min_p, presence_penalty, frequency_penalty,
                    repetition_penalty, seed, state_from, state_to, second_text, pool_from) &&
              page_table.rows % seats == 0 && state_table.rows == seats && bias_ids.rows == seats &&
              bias_values.rows == seats && bias_ids.width == bias_values.width,
          "step buffers: the seat arrays differ in shape");
  require(all_sized(seats, prompt_top_count, listed_count, processed) &&
              all_sized(row_tokens.size(), ranks) && listed_ids.rows == seats &&
              listed_logprobs.rows == max_rows() && listed_logprobs.width == listed_ids.width,
          "step buffers: the arrays for logprobs differ in shape");
  require(page_table.width >= ceil_div(context(), kPageSize),
          "step buffers: the page table is shorter than the context");
}

int StepBuffers::check_place(int token, Vocabs vocabs) const {
  require(below(token_seats[token], history.rows), "step: a seat is out of range");
  require(below(token_positions[token], context()), "step: a position is out of range");
  const int slot = adapter_slot[token_seats[token]];
  require(below(slot, vocabs.size()) && vocabs[slot] > 0, "step: an adapter slot is empty");
  return vocabs[slot];
}

void StepBuffers::check_body(Vocabs vocabs) const {
  require(below(tokens(), max_tokens() + 1), "step: the token count is out of range");
  require(below(sequences(), sequence_offsets.size()), "step: the sequence count is out of range");
  for (int token = 0; token < tokens(); token++) {
    const int vocab = check_place(token, vocabs);
    require(below(token_id(token), vocab), "step: a token id is outside the vocabulary");
    require(below(token_supplies[token], supplied.rows + 1), "step: an embedding is out of range");
  }
  for (int table = 0; table < tables(); table++) {
    for (const int slot : slots_in(table).first(tokens())) {
      require(below(slot, pages * kPageSize), "step: a slot is out of range");
    }
  }
  require(sequence_offsets[0] == 0 && sequence_offsets[sequences()] == tokens(),
          "step: the sequences do not cover the tokens");
  for (int sequence = 0; sequence < sequences(); sequence++) {
    const int first = sequence_offsets[sequence], end = sequence_offsets[sequence + 1];
    require(first < end && end <= tokens(), "step: the sequence offsets do not rise");
    for (int token = first + 1; token < end; token++) {
      require(token_seats[token] == token_seats[first] &&
                  token_positions[token] == token_positions[token - 1] + 1,
              "step: a sequence's tokens are not consecutive");
    }
    for (int token = first; token < end; token++) {
      require(below(token_ahead[token], end - token) &&
                  (token == first || token_ahead[token] + 1 >= token_ahead[token - 1]),
              "step: a token looks past its span, or less far than the one before");
    }
    check_blocks(token_seats[first], token_positions[first], token_positions[end - 1] + 1);
  }
}

void StepBuffers::check_blocks(int seat, int start, int end) const {
  for (int table = 0; table < tables(); table++) {
    for (const int block : std::span(pages_of(table, seat), ceil_div(end, kPageSize))) {
      require(below(block, pages), "step: a page is out of range");
    }
  }
  for (const int block : std::span(state_table[seat], state_table.width)) {
    require(below(block, pages), "step: a block of state is out of range");
  }
  require(below(state_from[seat], start + 1) && state_from[seat] <= state_to[seat] &&
              state_to[seat] <= end,
          "step: a state's position is out of range");
}

void StepBuffers::check_head(Vocabs vocabs) const {
  require(below(rows(), max_rows() + 1), "step: the row count is out of range");
  for (int row = 0; row < rows(); row++) {
    const int token = row_tokens[row];
    require(below(token, tokens()) && token < max_tokens(), "step: a row's token is out of range");
    const int vocab = check_place(token, vocabs);
    if (vectors.rows) continue;  // Nothing is drawn.
    const int seat = token_seats[token], next = token_positions[token] + 1;
    require(next < context(), "step: a row's next position is outside the context");
    require(!is_scored(token) || below(history[seat][next], vocab),
            "step: a scored token is outside the vocabulary");
    require(!row_masks[row] ||
                (below(row_masks[row], masks.rows + 1) && ceil_div(vocab, 32) <= masks.width),
            "step: a mask is out of range");
    require(below(top_count[seat], top_ids.width + 1) &&
                below(int64_t(prompt_top_count[seat]) + 1, top_ids.width + 2),
            "step: too many top logprobs");
    require(below(listed_count[seat], listed_ids.width + 1), "step: too many listed ids");
    for (int i = 0; i < listed_count[seat]; i++) {
      require(below(listed_ids[seat][i], vocab), "step: a listed id is outside the vocabulary");
    }
    require(below(bias_count[seat], bias_ids.width + 1), "step: too many logit biases");
    for (int i = 0; i < bias_count[seat]; i++) {
      require(below(bias_ids[seat][i], vocab), "step: a biased id is outside the vocabulary");
    }
  }
}

}  // namespace playhead
