#pragma once

// An endpoint's NICs, and the registration of its buffers with them.

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/rdma/keys.h"
#include "engine/rdma/port_table.h"
#include "engine/transport/backend.h"

namespace crossdock {

/// Registers each buffer with the NICs that need it, and counts each NIC's traffic. Thread-safe: the links to all peers
/// share it.
class NicSet {
 public:
  /// Returns how far the buffer is from each port, in the ports' order. All zeros will do if that isn't known. It runs
  /// on the blocking pool, before the buffer is registered.
  using DistanceFunction = std::function<Distances(const Buffer&)>;

  /// A buffer is registered with remote access only once a peer needs that.
  enum class Use : std::uint8_t { local, remote };

  NicSet(const BackendContext& context, std::vector<Port> ports, DistanceFunction distances_to);

  PortTable& ports() const { return *ports_; }
  const Port& port(std::size_t index) const { return ports_->at(index); }
  /// The result never changes. When a port becomes active, later calls return another list, of the same length.
  const std::vector<NicAddress>& addresses() const { return ports_->addresses(); }

  /// Returns the keys for this side's work requests, or null unless some NIC has registered all of the buffer.
  std::shared_ptr<const Keys> local_keys(const Buffer& buffer) const;
  /// Returns the keys for peers, once `ensure_registered` has returned true for that use.
  const Keys& remote_keys(const Buffer& buffer) const;
  /// Returns why the NICs can't reach this GPU buffer. The result is empty unless a registration has failed.
  std::string gpu_failure(const Buffer& buffer) const;

  /// Registers the buffer with the nearest NICs that accept it, and with those in `also`. Each call registers at most
  /// one piece, and returns whether the work is done. A NIC in `also` then has keys or has refused. Throws if no NIC
  /// accepts the buffer.
  ///
  /// The caller runs on the blocking pool, and keeps the memory alive. That pool has one thread, so no two
  /// registrations overlap.
  bool ensure_registered(const Buffer& buffer, Use use, NicMask also = 0);

  void add_traffic(std::size_t port, Action action, std::uint64_t bytes);
  void add_stats(Stats& stats) const;

 private:
  struct Registration;
  friend struct Registrations;

  /// Returns null if these NICs have never been asked to register the buffer. The caller holds the mutex.
  Registrations* registrations_of(const Buffer& buffer) const;
  std::shared_ptr<Registration> make_registration(const Buffer& buffer) const;
  NicMask nearest_untried(const Buffer& buffer, const Registration& registration) const;
  void register_next_piece(const Buffer& buffer, Use use, Registration& registration) const;
  void warn_of_refusals(const Registration& registration);

  os::Executor& blocking_pool_;
  const std::shared_ptr<PortTable> ports_;
  DistanceFunction distances_to_;
  std::deque<std::array<std::atomic<std::uint64_t>, 2>> traffic_;  ///< Bytes written and bytes read, by port.
  std::shared_ptr<std::mutex> mutex_;                              ///< Guards each buffer's `registrations`.
  NicMask warned_of_ = 0;                                          ///< Only the blocking pool uses this.
};

}  // namespace crossdock
