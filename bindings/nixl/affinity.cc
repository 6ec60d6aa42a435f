#include "bindings/nixl/affinity.h"

#include <cstring>
#include <filesystem>
#include <string>

namespace crossdock::nixl {

Unpinned::Unpinned() {
  if (sched_getaffinity(0, sizeof before_, &before_) != 0) return;
  cpu_set_t wide = before_;
  std::error_code unreadable;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    cpu_set_t its;
    if (sched_getaffinity(std::stoi(thread.path().filename()), sizeof its, &its) == 0) CPU_OR(&wide, &wide, &its);
  }
  // The kernel keeps those that the container allows.
  if (CPU_COUNT(&wide) == 1) std::memset(&wide, 0xff, sizeof wide);
  sched_setaffinity(0, sizeof wide, &wide);
}

}  // namespace crossdock::nixl
