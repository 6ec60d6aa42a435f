#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string_view>

#include "backends/ucx/ucp.h"

namespace crossdock {

/// Throws Error unless the status is UCS_OK.
void check(ucs_status_t status, std::string_view doing);

/// A context with the devices that the user's UCX settings allow, less the TCP interfaces outside the scope.
std::shared_ptr<ucp_context> start_context(const UcpTcpScope& scope);

}  // namespace crossdock
