#pragma once

#include <functional>
#include <memory>

#include "crossdock/endpoint.h"
#include "engine/ep/format.h"
#include "engine/ep/polling.h"

namespace crossdock::ep {

/// Runs stages on a group's device, and owns their State.
class Runner {
 public:
  /// `sms` is for a GPU. `poll` is for the waits of `run` and `await`.
  Runner(Endpoint& endpoint, Place place, unsigned sms, Poll poll);

  State* state() const { return static_cast<State*>(state_.data); }
  unsigned sms() const { return sms_; }
  /// These two need an idle device.
  void reset(const State& fresh) const;
  void stop() const;

  void run(const Call& call, Stage stage, void* stream) const;
  /// Returns once what has been run so far has ended. `meanwhile` may run more.
  void await(void* stream, const std::function<void()>& meanwhile = {}) const;
  /// The State outlives this object, marked as closed, so that a graph which is replayed later does no harm.
  void keep_for_graphs();

 private:
  Memory state_;
  Memory upload_;
  unsigned sms_;
  Poll poll_;
  bool kept_ = false;
};

}  // namespace crossdock::ep
