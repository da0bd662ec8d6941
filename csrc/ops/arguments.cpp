#include "ops/arguments.h"

namespace playhead {
namespace {

// A function, so that the map exists whichever file's statics are made first.
std::map<std::string, RecordOp>& registry() {
  static std::map<std::string, RecordOp> ops;
  return ops;
}

}  // namespace

Registration::Registration(const char* name, RecordOp record) { registry().emplace(name, record); }

void record_op(const std::string& name, Recording& to, const Arguments& given) {
  try {
    const auto found = registry().find(name);
    require(found != registry().end(), "no file in csrc/ops/ registers this op");
    found->second(to, given);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(name + ": " + error.what());
  }
}

}  // namespace playhead
