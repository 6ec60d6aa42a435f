#pragma once

// The `ucx` transport: reads and writes as UCX's tagged messages. The code that links to UCX is a module, in ucp/.

#include "engine/os/fabrics.h"
#include "engine/transport/backend.h"

namespace crossdock {

std::string ucx_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_ucx(const BackendContext& context);

/// Whether UCX would fall back on TCP. That goes for InfiniBand and RoCE too, since `rdma` serves those while they
/// work.
bool ucx_only_sockets(const os::Fabrics& fabrics);

}  // namespace crossdock
