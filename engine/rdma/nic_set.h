#pragma once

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

struct Port {
  std::shared_ptr<Nic> nic;
  NicAddress address;
  std::uint64_t bytes_per_second = 0;
};

/// An endpoint's NICs, and the registration of buffers with them. Thread-safe.
class NicSet {
 public:
  /// Of a buffer that has been registered, so that its pages exist.
  using Measure = std::function<Distances(const Buffer&)>;

  /// A buffer is registered with remote rights only once a peer needs that.
  enum class Use : std::uint8_t { here, by_peers };

  NicSet(const BackendContext& context, std::vector<Port> ports, Measure measure);

  const Port& port(std::size_t index) const { return ports_.at(index); }
  const std::vector<NicAddress>& addresses() const { return addresses_; }

  /// The keys for this side's works; null unless it is registered.
  std::shared_ptr<const Keys> local_keys(const Buffer& buffer) const;
  /// Why the NICs can't reach this GPU buffer, if that has been found.
  std::string refusal(const Buffer& buffer) const;
  /// On the blocking_pool, and while the memory is sure to live: registers the next piece, unless that one is done
  /// already. Returns the keys so far, which only the blocking_pool may read. Throws if it can't.
  const Keys& ensure_registered(const Buffer& buffer, Use use, std::uint64_t piece = -1ULL);

  void add_traffic(std::size_t port, Action action, std::uint64_t bytes);
  void count(Stats& stats) const;

 private:
  struct Registration;
  friend struct Registrations;

  std::shared_ptr<Registration> begin(const Buffer& buffer) const;
  void pin_next_piece(const Buffer& buffer, Use use, Registration& registration) const;

  os::Executor& blocking_pool_;
  std::vector<Port> ports_;
  std::vector<NicAddress> addresses_;
  Measure measure_;
  std::deque<std::array<std::atomic<std::uint64_t>, 2>> traffic_;
  mutable std::mutex mutex_;
};

}  // namespace crossdock
