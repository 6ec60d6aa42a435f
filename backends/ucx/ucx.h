#pragma once

// The `ucx` transport: reads and writes as UCX's tagged messages. The code that links to UCX is a module, in ucp/.

#include "engine/transport/backend.h"

namespace crossdock {

std::string ucx_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_ucx(const BackendContext& context);
bool ucx_only_sockets(const Settings& settings);

}  // namespace crossdock
