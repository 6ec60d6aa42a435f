#pragma once

// The "packed" path of a NIC backend: reads and writes as messages, for what can't go one-sidedly.

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "engine/rdma/nic_set.h"
#include "engine/stream/stream_backend.h"

namespace crossdock {

/// Each end of a stream pins two rings. Calls are short, and every peer may have a stream for them.
inline constexpr std::uint32_t kDataRingBytes = 512 << 10;
inline constexpr std::uint32_t kCallRingBytes = 64 << 10;

/// Makes streams that run through rings in registered memory, and spreads those streams over the NICs. Thread-safe.
class PackedBackend final : public StreamBackend {
 public:
  PackedBackend(std::string_view name, const BackendContext& context, const NicSet& nics);

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override;
  std::unique_ptr<Stream> accept(const PeerInfo& peer, FramedStream socket,
                                 std::span<const os::Fd> descriptors) override;
  bool carries_calls() const override { return true; }

 private:
  std::unique_ptr<FabricStream> make_stream(std::size_t nic, bool for_calls,
                                            const std::function<void()>& on_failure) const;
  std::uint8_t pick_nic(Incarnation peer);

  const NicSet& nics_;
  os::Executor& connect_pool_;
  std::mutex mutex_;  ///< Guards the members below, which all peers share.
  /// When a stream to a peer last failed on one of this side's NICs.
  std::map<std::pair<Incarnation, std::uint8_t>, Instant> recent_failures_;
  std::size_t rotation_ = 0;
};

}  // namespace crossdock
