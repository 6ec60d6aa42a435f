#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/transport/link.h"
#include "engine/transport/link_host.h"

namespace crossdock {

/// How long a connection that owes a reply may be silent before it is suspected.
inline Duration stall_limit(const Settings& settings) { return settings.timeout / 3; }

/// A link that keeps connections to one peer. If they fail, it hands its sub-transfers back, and the engine finds them
/// another route. Used under the peer's lock.
class PeerLink : public Link {
 public:
  PeerLink(LinkHost& host, std::string_view transport, std::string_view path) : Link(transport, path), host_(host) {}

  /// Gives up every connection. Returns whether they may have carried anything, in which case a fence must follow.
  virtual bool interrupt() = 0;
  /// Makes connections for what is queued.
  virtual void resume() = 0;
  /// Called now and then while the peer has transfers. It notices what has stalled, and tries again what has failed.
  virtual void progress(Instant now) = 0;
  virtual std::size_t connections() const = 0;

  /// Whether the owner closes this link's connections when a control connection ends.
  virtual bool ends_with_session() const { return false; }

  /// A stray write is a slice of a failed write that has been sent and not yet acknowledged.
  virtual bool has_stray_writes() const { return false; }
  /// The oldest progress of the connections that carry stray writes; kNever if none does.
  virtual Instant progress_of_strays() const { return kNever; }

  /// TCP connections stay silent while the peer is frozen. For those, this returns the oldest progress of the ones that
  /// owe a reply, or kNever.
  virtual Instant silent_since() const { return kNever; }
  /// The peer is known to be running, so the connections that have been silent since before `cutoff` have failed.
  virtual void replace_silent(Instant /*cutoff*/) {}

  /// Lines for `Peer::explain`.
  virtual std::vector<std::string> condition() const;

  /// Why the link is down, if it is. With the fault `no_route`, waiting won't help.
  const std::optional<Error>& outage() const { return outage_; }

 protected:
  /// The engine routes nothing new to the link's backend until the link has come up.
  void go_down(const Error& why);
  void come_up();

  PeerState& peer() const { return host_.peer(); }
  const Settings& settings() const { return peer().context().settings; }

  LinkHost& host_;

 private:
  std::optional<Error> outage_;
};

/// Makes one kind of a backend's links. The engine asks once for each peer, under that peer's lock.
class LinkFactory {
 public:
  virtual std::unique_ptr<PeerLink> make_link(LinkHost& host) = 0;

 protected:
  ~LinkFactory() = default;
};

}  // namespace crossdock
