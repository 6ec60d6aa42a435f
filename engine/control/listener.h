#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>

#include "engine/control/peer_table.h"

namespace crossdock {

/// Accepts connections, reads each one's first frame, and hands those that prove a key or a ticket to their peer's
/// Pairing. Only the endpoint's loop touches it, so it has no lock.
class Listener {
 public:
  /// Says whether a credential is that of a valid ticket of this endpoint.
  using TicketCheck = std::function<bool(const Credential&)>;

  Listener(PairingContext& context, PeerTable& peers, TicketCheck is_valid)
      : context_(context), peers_(peers), is_valid_(std::move(is_valid)) {}

  /// Opens the listening sockets, and gives the endpoint its address.
  void listen();

  /// How many connections have not finished their handshake. Any thread may call this.
  std::size_t handshakes() const { return handshake_count_; }

  /// Closes those connections, after the endpoint's threads have stopped.
  void clear();

 private:
  class Handshake;

  void start_accepting(os::Fd socket, bool local);
  os::Next accept_waiting(const os::Fd& socket, bool local);
  void remove(Handshake& handshake);

  PairingContext& context_;
  PeerTable& peers_;
  TicketCheck is_valid_;
  std::deque<std::shared_ptr<Handshake>> handshakes_;  ///< The oldest first.
  std::atomic<std::size_t> handshake_count_ = 0;
};

}  // namespace crossdock
