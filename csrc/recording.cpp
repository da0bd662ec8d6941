#include "recording.h"

#include <chrono>

namespace playhead {

// The last step's tokens become text and are sent while this one starts. From so many streams on,
// that takes long enough to be worth a core.
constexpr int kStreamsForACore = 4;

Recording::Recording(AdapterSlots& adapters, const StepBuffers& step, Part part)
    : device(adapters.device), adapters(adapters), step(step), part(part) {
  step.check_shapes();
  runs_.reserve(max_rows());
}

void Recording::expect(Rows value, int width, const char* otherwise) const {
  require(width > 0 && value.width == width && value.rows >= max_rows(), otherwise);
}

void Recording::list_runs(int count) {
  runs_.clear();
  for (int row = 0; row < count; row++) {
    const int slot = adapter_slot(row);
    if (slot == kBaseSlot) continue;
    if (row == 0 || slot != adapter_slot(row - 1)) runs_.push_back({row, row, slot});
    runs_.back().end++;
  }
}

void Recording::append(Launch launch, size_t scratch, size_t shared) {
  const std::lock_guard lock(device.busy);
  device.reserve_scratch(scratch);
  device.shared.reserve(shared);
  launches_.push_back(std::move(launch));
}

void Recording::run(size_t first, size_t end, std::vector<double>* times) {
  const std::lock_guard lock(device.busy);
  require(first <= end && end <= size(), "recording: no such launch");
  part == Part::body ? step.check_body(adapters.vocabs()) : step.check_head(adapters.vocabs());
  for (const auto& check : checks_) check();
  const int count = part == Part::body ? step.tokens() : step.rows();
  if (count == 0) return;
  list_runs(count);
  if (part == Part::body && first == 0 && step.sequences() >= kStreamsForACore) {
    device.pool.lend_a_core();
  }
  const FlushSubnormals flush;
  const auto note_time = [&] {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    times->push_back(std::chrono::duration<double>(now).count());
  };
  for (size_t i = first; i < end; i++) {
    if (times) note_time();
    launches_[i](count);
  }
  if (times) note_time();
}

}  // namespace playhead
