#pragma once

#include <memory>
#include <optional>

#include "engine/control/rpc_client.h"
#include "engine/control/session_pair.h"
#include "engine/transport/backoff.h"

namespace crossdock {

/// Carries the atomics, signals and notifications of one pairing over a NIC, where the data goes that way too.
///
/// They travel in a session over one of the backend's streams, under TLS. Until that session is ready, and whenever it
/// fails, the RpcClient sends them over the control connection. Each is still applied once, since the calls are
/// numbered. Used under the peer's lock.
class FabricCalls final : private SessionHandler {
 public:
  /// `control` gets the calls and replies that arrive.
  FabricCalls(const LocalEndpoint& endpoint, ConnectionLimit& limit, PeerState& peer, RpcClient& client,
              SessionHandler& control)
      : endpoint_(endpoint), peer_(peer), client_(client), control_(control), sessions_(limit) {}

  /// Dials a session if the peer is reached by a NIC, unless there is one or the last has failed too recently.
  void connect(const PeerInfo& info, const Key& their_key);
  void accept(const PeerInfo& info, const ConnectionHello& hello, const Key& our_key, FramedStream socket);

  /// Gives up a session on which a call has had no reply for too long.
  void check_progress(Instant now);
  void drop_sessions();
  /// A clause for `Peer::explain`, which is empty if calls have never been meant for a NIC.
  std::string condition() const;
  const SessionPair& sessions() const { return sessions_; }

 private:
  FramedStream dial(SessionInfo& info) override;
  void on_handshake_frame(const std::shared_ptr<Session>& session, Frame& frame, FramedStream& stream) override;
  void on_frame(const std::shared_ptr<Session>& session, Frame& frame) override;
  void on_progress(Instant now) override { client_.record_fabric_progress(now); }
  void on_writable(Session& session) override { control_.on_writable(session); }
  void on_failure(Session& session, const std::exception& error) override;

  void drop(Session& session);

  const LocalEndpoint& endpoint_;
  PeerState& peer_;
  RpcClient& client_;
  SessionHandler& control_;

  std::optional<Backend*> backend_;  ///< Unset until it has been looked for, and null if there is none.
  PeerInfo info_;
  Key their_key_;
  SessionPair sessions_;
  Backoff backoff_;
  std::string last_failure_;
};

}  // namespace crossdock
