// A list of launches over fixed buffers. Counts are read when it is replayed, so one recording
// serves every batch.
#pragma once

#include <functional>
#include <vector>

#include "adapter.h"
#include "device.h"
#include "step_buffers.h"

namespace playhead {

// The body runs over a step's tokens, the head over the rows that need logits.
enum class Part { body, head };

class Recording {
 public:
  // A launch is given the number of tokens or rows that are live.
  using Launch = std::function<void(int count)>;

  // Consecutive tokens or rows that have one adapter.
  struct Run {
    int first, end, slot;
  };

  Recording(AdapterSlots& adapters, const StepBuffers& step, Part part);

  Device& device;
  AdapterSlots& adapters;
  const StepBuffers step;
  const Part part;

  int max_rows() const { return part == Part::body ? step.max_tokens() : step.max_rows(); }
  int adapter_slot(int row) const {
    return step.adapter_slot[step.token_seats[part == Part::body ? row : step.row_tokens[row]]];
  }
  // Of the step that is running. Rows without an adapter are in none.
  const std::vector<Run>& runs() const { return runs_; }

  // Throws `otherwise` unless `value` is `width` wide and can hold the largest step.
  void expect(Rows value, int width, const char* otherwise) const;
  // `scratch` and `shared` are the floats that the launch needs of the device's two kinds.
  void append(Launch launch, size_t scratch = 0, size_t shared = 0);
  // Adds a check of the step's indices that only one op can make. It runs before any launch.
  void add_check(std::function<void()> check) { checks_.push_back(std::move(check)); }

  size_t size() const { return launches_.size(); }
  // Checks the step's indices, then runs the launches in [first, end). `times` gets the clock,
  // in seconds, before each and after the last.
  void run(size_t first, size_t end, std::vector<double>* times = nullptr);

 private:
  void list_runs(int count);

  std::vector<Launch> launches_;
  std::vector<std::function<void()>> checks_;
  std::vector<Run> runs_;
};

}  // namespace playhead
