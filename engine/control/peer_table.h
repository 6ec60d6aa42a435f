#pragma once

#include <deque>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/control/peer_state.h"

namespace crossdock {

/// Listens, dials, and keeps the peers and their pairings. Used under the endpoint's lock.
class Connections {
 public:
  explicit Connections(Core& core) : core_(core) {}

  /// Returns the address to give to peers.
  std::string listen(const std::string& where);
  void say_goodbye();
  /// After the threads have stopped.
  void clear();

  std::shared_ptr<PeerState> find(Incarnation incarnation) const;
  /// Makes the peer if it is new.
  std::shared_ptr<PeerState> peer(Incarnation incarnation, const std::string& name, const std::string& address);
  std::vector<std::shared_ptr<PeerState>> peers() const;
  void count(Stats& stats) const;

  /// Dials, unless there is a session or one is on its way.
  void connect(PeerState& peer, Duration delay = {});
  /// Gives up the connections that are older than `time`, and dials anew if calls are waiting.
  void reconnect(PeerState& peer, Instant time);
  /// Fails all that waits for the peer. A later transfer dials again.
  void lose(const std::shared_ptr<PeerState>& peer, const Error& error);
  /// As `lose`, for a peer that is known to have gone.
  void bury(const std::shared_ptr<PeerState>& peer, const Error& error);
  /// Buries a local peer whose control page says that it has gone.
  void check_pulse(const std::shared_ptr<PeerState>& peer);

  // What sessions and connections report.
  void require_room() const;
  /// A connection has failed for want of descriptors or memory. Logs that now and then.
  void warn_of_shortage(const std::exception& error);
  void established(const std::shared_ptr<Session>& session, const Key& their_key);
  void admit_lane(const ConnectionHello& hello, os::Fd socket, std::span<const os::Fd> descriptors);
  void lane_ended(PeerState& peer, const ServerConnection& connection);
  void dismiss(Session& stranger);
  /// It may be worth dialling again.
  void broken(Session& session, const std::string& why, Duration delay);
  /// It is not.
  void failed(Session& session, const Error& error);

 private:
  void start_listener(os::Fd socket, bool local);
  os::Next accept_waiting(const os::Fd& socket, bool local);
  void drop(Session& session);
  void set_dormant(PeerState& peer, bool dormant);

  Core& core_;
  std::unordered_map<Incarnation, std::weak_ptr<PeerState>> peers_;
  std::size_t peers_after_sweep_ = 0;
  /// Paired peers with no connection, the oldest first. They may come back, and resend their calls.
  std::list<std::shared_ptr<PeerState>> dormant_;
  std::deque<std::shared_ptr<Session>> strangers_;
  std::size_t accepted_ = 0;
  Instant next_warning_;
  std::uint64_t reconnects_ = 0;
};

}  // namespace crossdock
