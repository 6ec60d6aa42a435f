#pragma once

#include "engine/endpoint/engine.h"
#include "engine/stream/stream_link.h"

namespace crossdock {

/// Sends one empty request, to learn whether a link that is down works again.
class ProbeConnection final : public Connection {
 public:
  /// Under the endpoint's lock.
  ProbeConnection(StreamLink& link, std::shared_ptr<PeerState> peer, Backend& backend)
      : Connection(std::move(peer), false), link_(link), dial_(dialler(backend, false)) {
    note_progress();
    outbox_.push_back({empty_request(), Payload()});
  }

 private:
  void work() override {
    if (!attached()) dial_();
    if (input().peek(sizeof(Reply))) report({});
  }
  std::string substitute(const Message& /*message*/) override { return empty_request(); }
  bool wants_input() const override { return true; }
  void ended(const Error& why) override { report(why); }

  void report(const std::optional<Error>& why) {
    const std::scoped_lock lock(core_.mutex);
    link_.probe_ended(*this, why);
  }

  StreamLink& link_;
  std::function<void()> dial_;
};

}  // namespace crossdock
