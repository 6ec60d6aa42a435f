#pragma once

// An endpoint's open NICs: which of them are active, and the descriptors on which their rails wait.

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/rdma/nic.h"
#include "engine/rdma/nic_pairs.h"
#include "engine/transport/context.h"

namespace crossdock {

/// One open NIC, as a backend gives it to `make_nic_backend`.
struct Port {
  std::shared_ptr<Nic> nic;
  NicAddress address;
  std::uint64_t bytes_per_second = 0;  ///< The line rate, for pacing.

  /// A port whose address isn't active needs these two. Whenever the descriptor is readable, the function takes its
  /// events, and returns the port anew if it has become active. The function may block.
  int event_descriptor = -1;
  std::function<std::optional<Port>()> read_events;
};

/// A port keeps its index for good. Once active it stays so, because a rail to a port that has gone down again is
/// simply tried until it works. Thread-safe.
class PortTable {
 public:
  /// Also starts to watch the ports that aren't active.
  static std::shared_ptr<PortTable> start(const BackendContext& context, std::vector<Port> ports);
  PortTable(const BackendContext& context, std::vector<Port> ports);

  // What these two return stays valid, and never changes.
  const Port& at(std::size_t index) const { return current_.load()->ports.at(index); }
  const std::vector<NicAddress>& addresses() const { return current_.load()->addresses; }

  /// Returns one of the port's completion channels, or null if it has none. A port has at most one for each worker,
  /// however many rails it has, and the workers dispatch them. It may block.
  std::shared_ptr<CompletionChannel> completion_channel(std::size_t index);

 private:
  struct Version {
    std::vector<Port> ports;
    std::vector<NicAddress> addresses;
  };
  struct Channels {
    std::vector<std::shared_ptr<CompletionChannel>> all;
    std::size_t uses = 0;
  };

  void add_version(std::vector<Port> ports);
  os::Next watch(std::size_t index);

  os::Executor& workers_;
  const std::size_t worker_count_;
  std::mutex versions_mutex_;
  std::deque<Version> versions_;
  std::atomic<const Version*> current_ = nullptr;
  std::mutex channels_mutex_;
  std::vector<Channels> channels_;  ///< By port.
};

}  // namespace crossdock
