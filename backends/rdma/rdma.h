#pragma once

// The `rdma` transport, for InfiniBand and RoCE. It finds and opens the ports, and engine/rdma does the rest.

#include "engine/transport/backend.h"

namespace crossdock {

std::string rdma_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_rdma(const BackendContext& context);

/// Lists the ports that `rdma` would use, and those that it wouldn't.
void add_rdma_ports(const Settings& settings, Info& info);

}  // namespace crossdock
