#pragma once

// The `libfabric` transport, for EFA and Slingshot. It chooses a provider and opens its NICs, and engine/rdma does the
// rest. The code that links to libfabric is a module, in ofi/.

#include "engine/transport/backend.h"

namespace crossdock {

std::string libfabric_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_libfabric(const BackendContext& context);
bool libfabric_only_sockets(const Settings& settings);

}  // namespace crossdock
