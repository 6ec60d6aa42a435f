#pragma once

// Tells which of its transports UCX uses.

#include <ucp/api/ucp.h>

#include <set>
#include <vector>

#include "backends/ucx/ucp.h"

namespace crossdock {

/// The transports and devices that the context may use.
std::vector<UcpLane> resources_of(ucp_context_h context);

/// Those that UCX has chosen for the endpoint.
std::set<UcpLane> lanes_of(ucp_ep_h endpoint);

}  // namespace crossdock
