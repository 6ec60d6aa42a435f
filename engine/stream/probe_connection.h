#pragma once

#include "engine/stream/stream_link.h"

namespace crossdock {

/// Sends one empty request, to learn whether a link that is down works again.
class ProbeConnection final : public Connection {
 public:
  /// Called under the peer's lock.
  ProbeConnection(StreamLink& link, LinkHost& host, StreamBackend& backend)
      : Connection(host.peer(), ConnectionKind::bulk, nullptr),
        link_(link),
        dialler_(host, backend, ConnectionKind::bulk) {
    mark_progress();
    send_queue_.push_back({empty_request(), Payload()});
  }

 private:
  void process() override {
    if (!attached()) attach(dialler_.dial());
    if (input().peek(sizeof(SliceReply))) report({});
  }
  std::string replacement_header(const Message& /*message*/) override { return empty_request(); }
  bool wants_input() const override { return true; }
  void on_ended(const Error& why) override { report(why); }

  void report(const std::optional<Error>& why) {
    const std::scoped_lock lock(peer_->mutex());
    link_.probe_ended(*this, why);
  }

  StreamLink& link_;
  const Dialler dialler_;
};

}  // namespace crossdock
