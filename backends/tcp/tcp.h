#pragma once

// The `tcp` transport: reads and writes as messages over TCP connections. It reaches any peer and any memory.

#include "engine/transport/backend.h"

namespace crossdock {

std::unique_ptr<Backend> make_tcp(const BackendContext& context);

}  // namespace crossdock
