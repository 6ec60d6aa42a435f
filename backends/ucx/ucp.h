#pragma once

// The interface of libcrossdock_ucx.so, the module that links to UCX.

#include <memory>
#include <string>

#include "crossdock/api.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// A UCP context. Thread-safe. Its streams keep it alive. Failures throw Error.
class Ucp {
 public:
  virtual ~Ucp() = default;

  virtual std::unique_ptr<FabricStream> make_stream() = 0;
};

/// Where UCX's TCP transport may listen. UCX listens on the first address of each interface that it uses.
struct UcpTcpScope {
  std::string host;       ///< The address that the endpoint listens on. Empty if it listens on all.
  std::string interface;  ///< The interface whose first address is `host`, if there is one.
  bool ipv6 = false;
};

inline constexpr const char* kUcpModule = "libcrossdock_ucx.so";

/// The module's entry point.
extern "C" CROSSDOCK_API void crossdock_start_ucp(const UcpTcpScope& scope, std::shared_ptr<Ucp>& ucp);

}  // namespace crossdock
