#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "engine/control/peer_table.h"

namespace crossdock {

/// Accepts connections, takes each through its handshake, and hands those that prove a key or a ticket to their peer's
/// Pairing. Only the endpoint's loop touches it, so it has no lock.
class Listener {
 public:
  /// Returns the ticket's key, if the proof is of a valid ticket of this endpoint.
  using TicketCheck = std::function<std::optional<Key>(const TicketProof&, TicketProver&)>;

  Listener(PairingContext& context, PeerTable& peers, TicketCheck key_of)
      : context_(context), peers_(peers), key_of_(std::move(key_of)) {}

  /// Opens the listening sockets, and gives the endpoint its addresses.
  void listen();

  /// How many connections have proved nothing yet. Any thread may call this.
  std::size_t handshakes() const { return handshake_count_; }

  /// Closes the connections that are still in their handshake, after the endpoint's threads have stopped.
  void clear();

 private:
  class Handshake;

  void start_accepting(os::Fd socket, bool local);
  os::Next accept_waiting(const os::Fd& socket, bool local);
  /// Counts the connection as an accepted one, which no flood of strangers can push out. Throws if there is no room. A
  /// stranger can replay a hello, so only one connection at a time is promoted for each nonce.
  void promote(Handshake& handshake, const Key& nonce);
  /// The handshake to give up when the process is out of descriptors, or null.
  Handshake* most_dispensable() const;
  void remove(Handshake& handshake);

  PairingContext& context_;
  PeerTable& peers_;
  TicketCheck key_of_;
  std::deque<std::shared_ptr<Handshake>> handshakes_;  ///< Those that have proved nothing, the oldest first.
  std::map<decltype(Key::words), std::shared_ptr<Handshake>> promoted_;  ///< By their nonces.
  std::atomic<std::size_t> handshake_count_ = 0;
};

}  // namespace crossdock
