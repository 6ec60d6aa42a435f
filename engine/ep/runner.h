#pragma once

// Runs iterations on a group's device, whether that is the CPU or a GPU, and owns their RankState.

#include <functional>
#include <memory>

#include "crossdock/endpoint.h"
#include "engine/ep/host/stages.h"

namespace crossdock::ep {

class Runner {
 public:
  /// `sms` caps the blocks of each kernel. `run` and `await` call `poll` while they wait on the host.
  Runner(Endpoint& endpoint, Place place, unsigned sms, Poll poll, WakeProxy wake_proxy);

  RankState* state() const { return static_cast<RankState*>(state_.data); }
  unsigned sms() const { return sms_; }

  // On a GPU these queue a kernel on `stream`. On the host they return once the iteration has ended.
  void run(const DispatchCall& call, const Iteration& iteration, void* stream) const;
  void run(const CombineCall& call, const Iteration& iteration, void* stream) const;
  void run(const ControlCall& call, void* stream) const;
  /// Returns once the iterations that have been run so far have ended. `meanwhile` may run more, which aren't waited
  /// for.
  void await(void* stream, const std::function<void()>& meanwhile = {}) const;

  /// Keeps the state's memory for the rest of the process, since a graph that uses it may be replayed at any time.
  void keep_state_for_graphs();
  // The device must be idle for these two.
  /// Sets the one pointer in `fresh` that points into the state itself.
  void reset(RankState& fresh) const;
  /// Marks the state as failed, so that a graph which is replayed later gives NaN and touches no peer's memory.
  void stop() const;

 private:
  unsigned blocks_for(const Call& call) const;

  Memory state_;
  Memory upload_;  ///< On a GPU: the pinned memory through which `reset` copies.
  unsigned sms_;
  Poll poll_;
  WakeProxy wake_proxy_;
  bool may_start_early_ = false;
  bool state_is_kept_ = false;
};

}  // namespace crossdock::ep
