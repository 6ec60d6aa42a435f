#pragma once

// Keeps the engine's threads from inheriting the CPU affinity of a pinned thread.

#include <sched.h>

#include <optional>

namespace crossdock::nixl {

/// While this object lives, the calling thread may run on any core that some thread of the process may run on. Threads
/// that it starts meanwhile inherit that mask. vLLM pins the thread that makes the NIXL agent to one core, and the
/// engine's threads would otherwise all share that core.
///
/// If the whole process is pinned to one core, the mask is widened to every core. A process that is confined to several
/// cores stays on them.
class WideAffinity {
 public:
  WideAffinity();
  ~WideAffinity();
  WideAffinity(const WideAffinity&) = delete;
  WideAffinity& operator=(const WideAffinity&) = delete;

 private:
  std::optional<cpu_set_t> original_;  ///< Unset if the mask could not be read, and so was not changed.
};

}  // namespace crossdock::nixl
