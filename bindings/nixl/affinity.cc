#include "bindings/nixl/affinity.h"

#include <cstring>
#include <filesystem>
#include <string>

namespace crossdock::nixl {

WideAffinity::WideAffinity() {
  cpu_set_t wide;
  if (sched_getaffinity(0, sizeof wide, &wide) != 0) return;
  original_ = wide;
  std::error_code unreadable;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    cpu_set_t mask;
    if (sched_getaffinity(std::stoi(thread.path().filename()), sizeof mask, &mask) == 0) CPU_OR(&wide, &wide, &mask);
  }
  // The kernel reduces a full mask to the cores that the container allows.
  if (CPU_COUNT(&wide) == 1) std::memset(&wide, 0xff, sizeof wide);
  sched_setaffinity(0, sizeof wide, &wide);
}

WideAffinity::~WideAffinity() {
  if (original_) sched_setaffinity(0, sizeof *original_, &*original_);
}

}  // namespace crossdock::nixl
