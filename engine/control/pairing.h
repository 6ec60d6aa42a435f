#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "engine/control/connection_limit.h"
#include "engine/control/dialler_handshake.h"
#include "engine/control/dormant_peers.h"
#include "engine/control/fabric_calls.h"
#include "engine/control/rpc_client.h"
#include "engine/control/rpc_server.h"
#include "engine/control/session_pair.h"

namespace crossdock {

/// What the pairings of one endpoint share. Thread-safe.
struct PairingContext {
  LocalEndpoint& endpoint;
  ConnectionLimit limit;
  DormantPeers dormant;
  std::atomic<std::uint64_t> reconnects = 0;
};

/// What a Pairing tells the owner and the initiator, under the peer's lock.
class PairingEvents {
 public:
  /// Handles a call, whose arguments are in `in`. What it throws is the reply.
  virtual void on_call(const IncomingCall& call, Reader& in) = 0;
  /// The peer has proved the pairing key on a new data connection.
  virtual void on_data_connection(const ConnectionHello& hello, FramedStream socket,
                                  std::span<const os::Fd> descriptors) = 0;
  /// The peer has freed a buffer that it once granted.
  virtual void on_buffer_freed(BufferId buffer) = 0;

  /// Up to `most` of the peer's tickets, to prove in a hello that this endpoint may connect.
  virtual std::vector<Credential> tickets_to_show(std::size_t most) = 0;
  virtual void on_tickets_refused(std::span<const Credential> tickets, const Error& error) = 0;

  /// A control connection has ended, and news of revoked tickets and freed buffers may have been lost with it.
  virtual void on_session_lost() = 0;
  /// The peer can't be reached, so all that waits for it must fail. A later transfer dials again.
  virtual void on_peer_lost(const Error& error) = 0;
  /// Follows `on_peer_lost` if the peer is known to have died or closed its endpoint.
  virtual void on_peer_dead() = 0;

  /// Checks the peer's deadlines. Returns whether any transfer to it is still active.
  virtual bool on_tick(const Tick& tick) = 0;

 protected:
  ~PairingEvents() = default;
};

/// The control connections to one peer, and the calls that they carry in both directions. It dials when there is a call
/// to make, and dials again if a connection breaks. Used under the peer's lock, but where it says otherwise.
class Pairing final : private SessionHandler, private Ticker::Client {
 public:
  Pairing(PairingContext& context, PeerState& peer, PairingEvents& events);

  // These need no lock.
  PeerState& peer() const { return peer_; }
  LocalEndpoint& endpoint() const { return context_.endpoint; }
  /// The pairing key that the peer must prove to this endpoint.
  const Key& our_key() const { return our_key_; }
  /// As `dead`, and all that follows from that has been done.
  bool gone() const { return gone_; }

  RpcClient& client() { return client_; }
  const FabricCalls& fabric_calls() const { return fabric_calls_; }
  RpcServer& server() { return server_; }

  /// The pairing key that this endpoint proves to the peer.
  const Key& their_key() const { return their_key_; }
  /// Makes the proof that stands for one of the peer's tickets in a call.
  TicketProof prove(const Credential& ticket) { return our_proofs_.prove(ticket); }
  /// Checks the proofs in the peer's calls.
  TicketProver& their_proofs() { return their_proofs_; }
  /// What the last handshake proved. Unset before the first.
  const std::optional<PeerInfo>& info() const { return info_; }
  /// The ready control session that calls take, or null.
  const std::shared_ptr<Session>& session() const { return client_.session(); }
  /// The session that this endpoint has dialled, ready or not, or null.
  const std::shared_ptr<Session>& dialled_session() const { return sessions_.dialled(); }
  /// Whether the peer is known to have died or closed its endpoint.
  bool dead() const { return dead_; }

  /// Takes over a control connection that the listener has admitted.
  void accept_session(FramedStream stream, SessionInfo info, const Key& their_key);
  void accept_connection(const ConnectionHello& hello, FramedStream socket, std::span<const os::Fd> descriptors);

  /// Gives up the sessions that are older than `time`, and dials anew if calls are waiting.
  void reconnect(Instant time);
  /// Marks a local peer dead if its control page says that it has gone.
  void check_alive();

  /// Has `on_tick` called until the peer has no transfer or call left.
  void watch_deadlines();

  /// Writes the replies that are queued.
  void flush();
  void say_goodbye();
  /// Drops the sessions for good, after the endpoint's threads have stopped.
  void shut_down();

 private:
  FramedStream dial(SessionInfo& info) override;
  void on_handshake_frame(const std::shared_ptr<Session>& session, Frame& frame, FramedStream& stream) override;
  void on_frame(const std::shared_ptr<Session>& session, Frame& frame) override;
  void on_progress(Instant now) override { client_.record_progress(now); }
  void on_writable(Session& session) override;
  void on_failure(Session& session, const std::exception& error) override;
  bool tick(const Tick& tick) override;

  void connect(Duration delay = {});
  void on_new_call(CallKind kind);
  void on_welcome(const std::shared_ptr<Session>& session, const Key& their_key);
  /// The peer has refused the hello, and with it the tickets that it showed.
  void on_refusal(Session& session, const Error& error);
  void on_call(const std::shared_ptr<Session>& session, Reader& in);
  void drop(Session& session);
  /// Drops the session, and dials again after the delay if calls are waiting.
  void redial(Session& session, const std::string& why, Duration delay);
  /// Drops the session. Dialling again would not help.
  void give_up(Session& session, const Error& error);
  /// The session has ended because the peer has died or closed its endpoint.
  void on_departure(Session& session, const Error& error);
  void lose(const Error& error);
  void mark_dead(const Error& error);

  PairingContext& context_;
  PeerState& peer_;
  PairingEvents& events_;
  const Key our_key_;
  Key their_key_;
  TicketProver our_proofs_;
  TicketProver their_proofs_;
  std::optional<PeerInfo> info_;

  SessionPair sessions_;
  std::unique_ptr<DiallerHandshake> handshake_;  ///< Of the dialled session, until that is ready.
  RpcClient client_;
  RpcServer server_;
  FabricCalls fabric_calls_;

  bool ticket_refused_ = false;     ///< Since the last handshake that succeeded.
  std::optional<Error> departure_;  ///< Set once a session has shown that the peer is going.
  bool dead_ = false;
  std::atomic<bool> gone_ = false;
  bool shut_down_ = false;
  bool ticking_ = false;
  bool watched_since_tick_ = false;
};

}  // namespace crossdock
