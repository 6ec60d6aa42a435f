#pragma once

// The host side of the calls in device.h. See docs/device-api.md.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "crossdock/api.h"
#include "crossdock/device.h"
#include "crossdock/endpoint.h"

namespace crossdock {

struct DeviceChannelOptions {
  std::uint32_t signals = 1;            ///< How many signals peers may raise here.
  std::uint32_t queue_depth = 1 << 20;  ///< How many puts the proxy holds before kernels wait for room.
  std::optional<Duration> timeout;      ///< How long a kernel waits by default. If not set, it is the endpoint's.
};

/// Lets kernels send bytes of one buffer to peers, and wait for peers' signals. The kernels run where the buffer is: on
/// its GPU, or as threads of the CPU. Every call is thread-safe.
///
/// The endpoint must outlive the channel, and the channel must outlive the kernels that have its handle.
class CROSSDOCK_API DeviceChannel {
 public:
  DeviceChannel(Endpoint& endpoint, const Region& buffer, const DeviceChannelOptions& options = {});
  /// Closes the channel, and logs what `close` would throw.
  ~DeviceChannel();
  DeviceChannel(const DeviceChannel&) = delete;
  DeviceChannel& operator=(const DeviceChannel&) = delete;

  /// The ticket that a peer needs to raise this channel's signals.
  const std::string& signals_ticket() const;
  /// Connects to contiguous memory of a peer, and optionally to the signals of that peer's channel. Returns the number
  /// by which kernels name the peer: 0 for the first, and so on.
  std::uint32_t add_peer(std::string_view ticket, std::string_view signals_ticket = {}, bool force_proxy = false);
  /// Returns "stores" for a mapped peer, and otherwise the `Channel::path` that the proxy takes.
  std::string path(std::uint32_t peer) const;
  /// Taking the handle also has the proxy spin for a while, so that it is awake for the next kernel's puts.
  device::Handle handle() const;

  /// Waits for the puts that kernels have made so far, and throws the channel's first failure. Call it once the kernels
  /// have ended.
  void check();
  /// Finishes the puts, gives up the peers' memory and revokes `signals_ticket`. Throws as `check` does, unless `check`
  /// has thrown already. Kernels' calls then return false.
  void close();

  /// For the engine. The memory that the handle points to.
  const Region& state_region() const;

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace crossdock
