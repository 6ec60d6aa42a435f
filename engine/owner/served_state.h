#pragma once

#include <memory>
#include <set>
#include <vector>

#include "engine/owner/export_table.h"
#include "engine/owner/notification_queue.h"
#include "engine/stream/server_connection.h"

namespace crossdock {

/// What the owner's parts of all peers share. Each member is thread-safe.
struct OwnerContext {
  ExportTable& exports;
  NotificationQueue& notifications;
  ConnectionLimit& limit;
};

/// The owner's part of one peer: it handles the peer's calls, and keeps the connections and rails that the peer has
/// made to this endpoint. Used under the peer's lock.
class ServedState final : private ServerHost {
 public:
  ServedState(const OwnerContext& context, Pairing& pairing)
      : context_(context), pairing_(pairing), access_{ServedRails(pairing.peer().context().blocking_pool)} {}

  /// Handles every kind of call but those for the initiator and for channels.
  void on_call(const IncomingCall& call, Reader& in);
  void on_data_connection(const ConnectionHello& hello, FramedStream socket, std::span<const os::Fd> descriptors);
  /// Queues a notification from the peer. Throws if it has too many unread.
  void deliver(std::string_view payload);

  /// Tells the peer to drop its mapping or keys, if it has heard of the buffer.
  void on_buffer_dropped(BufferId buffer);

  /// The peer gets new rails only over a new session, by when it has dropped its grants.
  void on_session_lost() { access_.rails.close(); }
  void on_peer_dead();

  std::size_t rail_count() const { return access_.rails.count(); }

  /// Drops the connections, after the endpoint's threads have stopped.
  void clear();

 private:
  std::shared_ptr<ExportedMemory> admit(const TicketProof& proof, TicketProver& scope, Access wanted) override;
  bool endpoint_is_closing() const override { return pairing_.endpoint().closed(); }
  void connection_ended(const ServerConnection& connection) override;

  void open(const IncomingCall& call, const OpenCall& arguments);
  void export_memory(const IncomingCall& call, const ExportMemoryCall& arguments);
  void connect_rail(const IncomingCall& call, const RailCall& arguments);
  void apply_atomic(const IncomingCall& call, const AtomicCall& arguments);
  void fence(const IncomingCall& call, Reader& in);

  MemorySharing& sharing_of(std::string_view transport) const;
  /// Returns a function that runs `work` and replies with its result, to be called with no lock held.
  std::function<void()> replying_to(const IncomingCall& call, std::function<MemoryHandle()> work);
  PeerState& peer() const { return pairing_.peer(); }

  const OwnerContext context_;
  Pairing& pairing_;
  std::vector<std::shared_ptr<ServerConnection>> connections_;
  DirectAccess access_;
  std::uint64_t fenced_epoch_ = 0;  ///< Connections and rails up to this epoch are refused.
  std::set<BufferId> known_buffers_;
  NotificationQueue::Quota quota_;
};

}  // namespace crossdock
