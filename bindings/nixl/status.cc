#include "bindings/nixl/status.h"

#include <cstdio>

namespace crossdock::nixl {

void print(LogLevel level, const std::string& message) {
  if (level >= LogLevel::warning) std::fprintf(stderr, "crossdock: %s\n", message.c_str());
}

Status status_of(const Error& error) {
  print(LogLevel::error, error.what());
  // A peer that refuses its own metadata has restarted, or deregistered the memory. In both cases, the caller
  // must add the peer again.
  const bool stale = error.fault() == Fault::peer_lost || error.fault() == Fault::access_denied;
  return stale ? Status::remote_disconnect : Status::backend;
}

}  // namespace crossdock::nixl
