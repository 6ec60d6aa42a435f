#pragma once

#include <memory>
#include <mutex>

#include "engine/control/listener.h"
#include "engine/endpoint/closing.h"
#include "engine/endpoint/peer_parts.h"
#include "engine/owner/revoker.h"

namespace crossdock {

/// What an Endpoint refers to. It builds the parts, connects them, and closes them in order. It has no state of its
/// own beside them, and no code outside this folder knows of it.
///
/// Peers and regions keep it alive, and it keeps some of them alive. Closing breaks those cycles and stops the threads,
/// so whoever drops the last reference has only memory to free.
class EndpointParts : public std::enable_shared_from_this<EndpointParts> {
 public:
  /// Returns an endpoint that is listening.
  static std::shared_ptr<EndpointParts> start(const EndpointOptions& options);

  explicit EndpointParts(const EndpointOptions& options);
  ~EndpointParts() { local_.stop(); }

  LocalEndpoint& local() { return local_; }
  RegionTable& regions() { return regions_; }
  ExportTable& exports() { return exports_; }
  Revoker& revoker() { return revoker_; }
  NotificationQueue& notifications() { return notifications_; }
  ChannelTable& channels() { return channels_; }
  PeerTable& peers() { return peers_; }

  /// Lists a region that the user has registered or allocated.
  Region add_region(const std::shared_ptr<RegionState>& region);

  Stats stats();

  /// Throws a timeout if a ticket can't be fenced, and can then be called again; with `regardless`, the threads stop
  /// all the same. Otherwise it throws the first error of a detached transfer, once it has closed.
  void close(CloseTimeout timeout, bool regardless);

  /// For a forked child, where the parts must never be destroyed, because their threads don't exist there.
  void leak() { leaked_ = shared_from_this(); }

 private:
  std::shared_ptr<Pairing> make_peer(Incarnation incarnation, const std::string& name, const std::string& address);
  /// Calls the function for each peer in turn, under that peer's lock.
  void for_each_peer(const std::function<void(PeerParts&)>& function);
  void on_buffer_dropped(BufferId buffer);
  void close_region(const std::shared_ptr<RegionState>& region);
  PeerTransfers active_transfers(const std::function<bool(const PeerTransfer&)>& chosen = nullptr);
  void stop();

  LocalEndpoint local_;
  RegistrationCache cache_;
  RegionTable regions_;
  ExportTable exports_;
  Revoker revoker_;
  NotificationQueue notifications_;
  InitiatorContext initiator_;
  ChannelTable channels_;
  PairingContext pairings_;
  PeerTable peers_;
  Listener listener_;

  /// Makes closers take turns at stopping. It is never held while waiting for a fence, so each closer keeps its own
  /// timeout. No other thread takes it, and it comes before every lock of the lock order.
  std::mutex stop_mutex_;
  bool stopped_ = false;
  std::shared_ptr<EndpointParts> leaked_;
};

}  // namespace crossdock
