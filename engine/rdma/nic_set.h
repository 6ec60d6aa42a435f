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
#include "engine/rdma/nic.h"
#include "engine/transport/backend.h"

namespace crossdock {

/// One open NIC, as a backend gives it to `make_nic_backend`.
struct Port {
  std::shared_ptr<Nic> nic;
  NicAddress address;
  std::uint64_t bytes_per_second = 0;  ///< The line rate, for pacing.
};

/// Registers each buffer with every NIC, and counts each NIC's traffic. Thread-safe: the links to all peers share it.
class NicSet {
 public:
  /// Returns how far the buffer is from each port, in the ports' order. All zeros will do if that isn't known. It runs
  /// on the blocking pool once the buffer is registered, so the buffer's pages exist.
  using DistanceFunction = std::function<Distances(const Buffer&)>;

  /// A buffer is registered with remote access only once a peer needs that.
  enum class Use : std::uint8_t { local, remote };

  NicSet(const BackendContext& context, std::vector<Port> ports, DistanceFunction distances_to);

  const Port& port(std::size_t index) const { return ports_.at(index); }
  const std::vector<NicAddress>& addresses() const { return addresses_; }

  /// Returns the keys for this side's work requests, or null unless the buffer is fully registered.
  std::shared_ptr<const Keys> local_keys(const Buffer& buffer) const;
  /// Returns why the NICs can't reach this GPU buffer. The result is empty unless a registration has failed.
  std::string gpu_failure(const Buffer& buffer) const;
  /// Registers the buffer's next piece, unless the piece numbered `piece` is registered already. Returns the remote
  /// keys so far, and throws if the registration fails.
  ///
  /// The caller runs on the blocking pool, and keeps the memory alive. That pool has one thread, so only that thread
  /// may read the result, and no two registrations overlap.
  const Keys& ensure_registered(const Buffer& buffer, Use use, std::uint64_t piece = -1ULL);

  void add_traffic(std::size_t port, Action action, std::uint64_t bytes);
  void add_stats(Stats& stats) const;

 private:
  struct Registration;
  friend struct Registrations;

  /// Returns null if these NICs have never been asked to register the buffer. The caller holds the mutex.
  Registrations* registrations_of(const Buffer& buffer) const;
  std::shared_ptr<Registration> make_registration(const Buffer& buffer) const;
  void register_next_piece(const Buffer& buffer, Use use, Registration& registration) const;

  os::Executor& blocking_pool_;
  std::vector<Port> ports_;
  std::vector<NicAddress> addresses_;
  DistanceFunction distances_to_;
  std::deque<std::array<std::atomic<std::uint64_t>, 2>> traffic_;  ///< Bytes written and bytes read, by port.
  std::shared_ptr<std::mutex> mutex_;                              ///< Guards each buffer's `registrations`.
};

}  // namespace crossdock
