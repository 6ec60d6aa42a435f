#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "engine/control/session.h"
#include "engine/transport/link_host.h"

namespace crossdock {

struct RpcCall {
  CallKind kind;
  std::string body;
  RpcCallback callback;  ///< Null once the call has ended or been abandoned.
  Instant made;
  bool persistent = false;    ///< The call outlasts the timeout.
  std::uint64_t number = 0;   ///< Given when the call is first sent.
  std::uint64_t ordinal = 0;  ///< Its position among the calls of its window.
  Instant last_sent;

  bool was_sent() const { return number != 0; }
};

/// An endpoint's calls to one peer. They survive a broken connection: they are sent again, and the peer's RpcServer
/// repeats its reply to any that it has seen. Used under the peer's lock.
class RpcClient {
 public:
  /// `on_call` runs for each new call, so that the owner can dial and start the ticker.
  RpcClient(LocalEndpoint& endpoint, std::function<void(CallKind)> on_call)
      : endpoint_(endpoint), on_call_(std::move(on_call)) {}

  /// The callback never runs before this returns.
  std::shared_ptr<RpcCall> call(CallKind kind, std::string body, RpcCallback callback);
  /// The call will not be sent again. If it has been sent, the peer may still apply it.
  void abandon(RpcCall& call);

  /// The control session that calls take; null while there is none.
  const std::shared_ptr<Session>& session() const { return session_; }
  /// Sends the unanswered calls again over the new session, which may be null.
  void switch_to(std::shared_ptr<Session> session);
  /// While there is a session over a NIC, the ordered calls take that one instead.
  const std::shared_ptr<Session>& fabric_session() const { return fabric_session_; }
  void switch_fabric_to(std::shared_ptr<Session> session);
  const std::shared_ptr<Session>& session_for(CallKind kind) const {
    return is_ordered(kind) && fabric_session_ ? fabric_session_ : session_;
  }
  /// Sends as many waiting calls as the windows allow.
  void send_waiting();
  void on_reply(const Session& session, Frame& frame);

  void fail_all(const Error& error);
  /// Fails the ordered calls that have been sent, for when the peer has forgotten which of them it applied.
  void fail_unrepeatable(const Error& error);
  /// Fails the calls made before `time`, but for persistent ones. Returns whether there were any of either kind.
  bool fail_older(Instant time, const Error& error);

  bool busy() const { return unanswered_ > 0; }
  /// When a reply last came, or a long frame last grew in either direction.
  Instant last_progress() const { return last_progress_; }
  void record_progress(Instant now) { last_progress_ = now; }
  /// Progress over a NIC must not hide that the control connection has stalled.
  void record_fabric_progress(Instant now) {
    if (!waits_on_control()) last_progress_ = now;
  }
  /// Since when the peer has owed a reply, if only to a call that was abandoned; kNever if no call is waiting on the
  /// control connection now.
  Instant awaited_since() const { return waits_on_control() ? awaited_since_ : kNever; }
  /// When the oldest ordered call that has no reply was last sent; kNever if there is none.
  Instant oldest_ordered_call() const;

 private:
  struct Window {
    std::deque<std::shared_ptr<RpcCall>> waiting;
    std::map<std::uint64_t, std::shared_ptr<RpcCall>> sent;
    std::uint64_t ordinal = 0;
  };

  enum WindowIndex : std::size_t { kUnordered, kOrdered };

  Window& window_of(CallKind kind) { return windows_[is_ordered(kind) ? kOrdered : kUnordered]; }
  bool waits_on_control() const;
  void resend(WindowIndex index);
  bool has_room(CallKind kind);
  void transmit(RpcCall& call);
  void finish(RpcCall& call, const RpcReply& reply);
  void fail_if(const std::function<bool(const RpcCall&)>& chosen, const Error& error);

  LocalEndpoint& endpoint_;
  std::function<void(CallKind)> on_call_;
  std::shared_ptr<Session> session_;
  std::shared_ptr<Session> fabric_session_;
  std::array<Window, 2> windows_;
  std::size_t unanswered_ = 0;
  Instant last_progress_;
  Instant awaited_since_;
};

}  // namespace crossdock
