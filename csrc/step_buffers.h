// Everything that varies between steps. The arrays belong to the StepBuffers of step_buffers.py,
// which says what each one holds.
#pragma once

#include <cstdint>
#include <span>

#include "arrays.h"

namespace playhead {

// The size of the vocabulary in each adapter slot, or 0 if the slot is empty.
using Vocabs = std::span<const int>;

struct StepBuffers {
  int pages;  // The blocks in the pool.

  std::span<int32_t> counts;
  std::span<int32_t> token_positions, token_slots, token_seats, token_ahead, token_supplies;
  Grid<int32_t> rope_offsets;
  Grid<float> supplied;
  std::span<int32_t> sequence_offsets;
  std::span<int32_t> row_tokens, row_masks;
  Grid<int32_t> masks;

  Grid<int32_t> page_table, state_table, history, bias_ids, listed_ids;
  std::span<int32_t> state_from, state_to, second_text, pool_from;
  Grid<float> bias_values;
  std::span<int32_t> adapter_slot, bias_count, prompt_length, long_rope, top_k, top_count;
  std::span<int32_t> prompt_top_count, listed_count, processed;
  std::span<float> temperature, top_p, min_p;
  std::span<float> presence_penalty, frequency_penalty, repetition_penalty;
  std::span<uint64_t> seed;

  std::span<int32_t> sampled_ids, ranks;
  std::span<float> sampled_logprobs;
  Grid<int32_t> top_ids;
  Grid<float> top_logprobs, vectors, listed_logprobs;

  int tokens() const { return counts[0]; }
  int sequences() const { return counts[1]; }
  int rows() const { return counts[2]; }
  int max_tokens() const { return int(token_positions.size()); }
  int max_rows() const { return int(row_tokens.size()); }
  int context() const { return history.width; }
  int tables() const { return page_table.rows / history.rows; }

  const int32_t* pages_of(int table, int seat) const {
    return page_table[table * history.rows + seat];
  }
  std::span<const int32_t> slots_in(int table) const {
    const size_t size = token_slots.size() / tables();
    return token_slots.subspan(table * size, size);
  }

  int32_t token_id(int token) const { return history[token_seats[token]][token_positions[token]]; }
  // While drafting, how many drafts come before this one.
  int earlier_drafts(int token) const {
    return token_positions[token] - state_from[token_seats[token]];
  }
  // Whether the token after this one was given, and is to be scored rather than drawn.
  bool is_scored(int token) const {
    return token_positions[token] + 1 < prompt_length[token_seats[token]];
  }

  // Each throws unless the kernels can follow every index that it covers.
  void check_shapes() const;
  void check_body(Vocabs vocabs) const;
  void check_head(Vocabs vocabs) const;

 private:
  void check_blocks(int seat, int start, int end) const;
  // Returns the size of the token's vocabulary.
  int check_place(int token, Vocabs vocabs) const;
};

}  // namespace playhead
