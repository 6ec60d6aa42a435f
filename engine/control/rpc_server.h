#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/control/session.h"
#include "engine/wire/calls.h"

namespace crossdock {

/// A peer's call. Its handler must end it once, with `reply`, `refuse` or `reply_when`.
struct IncomingCall {
  std::shared_ptr<Session> session;
  std::uint64_t number = 0;
  CallKind kind{};
};

/// Keeps track of one peer's calls to this endpoint, so that each ordered call is applied only once. It is used under
/// the peer's lock.
class RpcServer {
 public:
  /// Gives the body of a reply once there is one, or throws the reply's error. It runs under the peer's lock.
  using Attempt = std::function<std::optional<std::string>()>;

  explicit RpcServer(PeerState& peer) : peer_(peer) {}

  /// Reads the head of a call. Returns nothing if the call has been seen before, in which case any reply is repeated.
  /// Throws Malformed if the peer breaks the protocol.
  std::optional<IncomingCall> accept(const std::shared_ptr<Session>& session, Reader& in);

  void reply(const IncomingCall& call, std::string body = {}, std::vector<os::Fd> descriptors = {});
  void refuse(const IncomingCall& call, const std::exception& error);
  /// Makes the attempt now, and then polls it until it ends.
  void reply_when(IncomingCall call, Attempt attempt);

  /// Polls the attempts at once, because one of them may be able to end. It takes the peer's lock itself.
  void retry();

  /// Sends the replies that went over a NIC, and that the peer may not have yet, over this session too.
  void repeat_fabric_replies(Session& session) const;

  /// Whether an ordered call before this one has no reply yet.
  bool has_pending_before(const IncomingCall& call) const;

  /// Drops the attempts, after the endpoint's threads have stopped.
  void clear() { polled_.clear(); }

 private:
  struct OrderedCall {
    std::optional<std::string> reply;  ///< Unset while the call is pending.
    /// The control session and the fabric session that last brought the call. The caller may have left either.
    std::array<std::weak_ptr<Session>, 2> sessions;

    void add(const std::shared_ptr<Session>& session) { sessions[session->over_fabric() ? 1 : 0] = session; }
  };

  struct PolledCall {
    IncomingCall call;
    Attempt attempt;
  };

  bool is_new(const IncomingCall& call, std::uint64_t floor);
  void send(const IncomingCall& call, std::string_view head, std::string rest, std::vector<os::Fd> descriptors);
  bool try_to_reply(const PolledCall& polled);
  os::Next poll();

  PeerState& peer_;
  std::map<std::uint64_t, OrderedCall> ordered_;
  std::uint64_t highest_ordered_ = 0;
  std::size_t pending_ = 0;
  std::vector<PolledCall> polled_;
  Instant last_polled_call_;
  std::weak_ptr<os::Task> poller_;
};

}  // namespace crossdock
