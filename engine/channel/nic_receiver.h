#pragma once

#include <span>

#include "engine/channel/nic_connection.h"

namespace crossdock {

/// The owner's end of a target that has counters. It raises a counter for each immediate that arrives. It then tells
/// the holder how many it has counted, in the immediate of an empty write.
class NicReceiver {
 public:
  static constexpr unsigned kDepth = 16;

  NicReceiver(std::unique_ptr<QueuePairs> queue_pair, std::span<std::uint64_t> counters)
      : connection_(std::move(queue_pair)), counters_(counters) {}

  NicConnection& connection() { return connection_; }

  /// Throws if the queue pair has failed, or the holder has broken the protocol.
  void progress();
  /// Counts nothing more, and returns whether the holder has yet to hear of all that was counted. An owner that closes
  /// as soon as it sees a counter must not make that counter's write fail.
  bool has_unheard_counts() noexcept;

 private:
  void acknowledge();

  NicConnection connection_;
  std::span<std::uint64_t> counters_;
  std::uint32_t counted_ = 0;  ///< These two wrap.
  std::uint32_t acknowledged_ = 0;
  unsigned acknowledgements_in_flight_ = 0;
};

}  // namespace crossdock
