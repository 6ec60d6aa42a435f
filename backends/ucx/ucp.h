#pragma once

// The interface of libcrossdock_ucx.so, the module that links to UCX.

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "crossdock/api.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// One of UCX's transports on one device, such as tcp on eth0.
struct UcpLane {
  std::string transport;
  std::string device;

  auto operator<=>(const UcpLane&) const = default;
};

/// Is told, when a stream connects, which lanes UCX has chosen for it.
using UcpLaneWatcher = std::function<void(const std::set<UcpLane>&)>;

/// A UCP context. Thread-safe. Its streams keep it alive. Failures throw Error.
class Ucp {
 public:
  virtual ~Ucp() = default;

  virtual std::unique_ptr<FabricStream> make_stream(UcpLaneWatcher watcher) = 0;
};

/// Where UCX's TCP transport may listen. UCX listens on the first address of each interface that it uses.
struct UcpTcpScope {
  std::string host;       ///< The address that the endpoint listens on. Empty if it listens on all.
  std::string interface;  ///< The interface whose first address is `host`, if there is one.
  bool ipv6 = false;
};

struct UcpOptions {
  UcpTcpScope tcp;
  bool forbids_tcp = false;
  /// Poll, and don't sleep on events. A context that can sleep takes only transports that have events.
  bool polls = false;
};

inline constexpr const char* kUcpModule = "libcrossdock_ucx.so";

/// The module's entry point.
extern "C" CROSSDOCK_API void crossdock_start_ucp(const UcpOptions& options, std::shared_ptr<Ucp>& ucp);

}  // namespace crossdock
