#pragma once

#include <sched.h>

namespace crossdock::nixl {

/// While it lives, threads that this one starts may run wherever any of the process's threads may. vLLM pins the thread
/// that makes the agent, and the engine's would otherwise inherit that core. A process that is pinned as a whole to one
/// core is taken for such a case too; one that is confined to several stays on them.
class Unpinned {
 public:
  Unpinned();
  ~Unpinned() { sched_setaffinity(0, sizeof before_, &before_); }
  Unpinned(const Unpinned&) = delete;
  Unpinned& operator=(const Unpinned&) = delete;

 private:
  cpu_set_t before_{};
};

}  // namespace crossdock::nixl
