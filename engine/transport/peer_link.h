#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/transport/backend.h"

namespace crossdock {

struct PeerState;

/// Some of an endpoint's backends: a bit for each rank.
using BackendSet = std::uint32_t;

/// How long a connection that owes an answer may be silent before it is suspected.
inline Duration stall_limit(const Settings& settings) { return settings.timeout / 3; }

/// When to try again what has failed.
class Backoff {
 public:
  /// It failed at work. If that happens again and again it is left alone for long, since each time stalls transfers.
  void strike();
  /// A trial failed, which costs transfers nothing. The pause is short beside the timeout of those that wait.
  void miss(Duration timeout);
  bool due(Instant now) const { return now >= due_; }

 private:
  Instant due_;
  Duration pause_{};
  Duration penalty_{};
  Instant last_strike_;
};

/// A link that keeps connections to one peer, which can fail. It then hands its sub_transfers back, and the core finds
/// them another route. Used under the endpoint's lock.
class PeerLink : public Link {
 public:
  PeerLink(PeerState& peer, Backend& backend, std::string_view path)
      : Link(backend.name(), path), peer_(peer), backend_(backend) {}

  /// Gives up every connection. Returns whether they may have carried anything, in which case a fence must follow.
  virtual bool interrupt() = 0;
  /// Makes connections for what is queued.
  virtual void resume() = 0;
  /// Called now and then while the peer has transfers: notices what has stalled, and tries again what has failed.
  virtual void tend(Instant now) = 0;
  virtual std::size_t connections() const = 0;
  /// The oldest progress of the connections that carry slices of failed writes; kNever if none does.
  virtual Instant progress_of_strays() const { return kNever; }
  /// For TCP connections, which stay silent while the peer is frozen: the oldest progress of those that owe an answer,
  /// or kNever.
  virtual Instant silent_since() const { return kNever; }
  /// The peer is at work, so those that have been silent since before `cutoff` have failed.
  virtual void replace_silent(Instant /*cutoff*/) {}
  /// Lines for `explain`.
  virtual std::vector<std::string> condition() const;

  Backend& backend() const { return backend_; }
  /// Why it is down, if it is. With the fault `no_route`, waiting won't help.
  const std::optional<Error>& outage() const { return outage_; }

 protected:
  /// No new sub_transfer is routed to its backend until it has come up.
  void go_down(const Error& why);
  void come_up();

  PeerState& peer_;
  Backend& backend_;

 private:
  void publish();

  std::optional<Error> outage_;
};

void resume_links(PeerState& peer);
void tend_links(PeerState& peer, Instant now);

}  // namespace crossdock
