#pragma once

#include "engine/device_api/proxy.h"

namespace crossdock::device_api {

/// Throws the first failure of a kernel's call or of the proxy, if there is one. A bad argument throws
/// std::invalid_argument, and all else throws Error.
void throw_any_failure(const KernelMemory& memory, const Proxy& proxy);

}  // namespace crossdock::device_api
