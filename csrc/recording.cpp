#include "recording.h"

namespace playhead {

Recording::Recording(Device& device, const StepBuffers& step, Part part)
    : device(device), step(step), part(part) {
  step.check_shapes();
}

void Recording::expect(Rows value, int width, const char* otherwise) const {
  const int rows = part == Part::body ? step.max_tokens() : step.max_rows();
  require(width > 0 && value.width == width && value.rows >= rows, otherwise);
}

void Recording::append(Launch launch, size_t scratch, size_t shared) {
  const std::lock_guard lock(device.busy);
  device.reserve_scratch(scratch);
  device.shared.reserve(shared);
  launches_.push_back(std::move(launch));
}

void Recording::run(size_t first, size_t end) {
  const std::lock_guard lock(device.busy);
  require(first <= end && end <= size(), "recording: no such launch");
  part == Part::body ? step.check_body() : step.check_head();
  const int count = part == Part::body ? step.tokens() : step.rows();
  if (count == 0) return;
  const FlushSubnormals flush;
  for (size_t i = first; i < end; i++) launches_[i](count);
}

}  // namespace playhead
