#pragma once

// Starts UCP so that it opens no TCP port outside the endpoint's `listen` address.

#include <ucp/api/ucp.h>

#include <memory>
#include <string_view>

#include "backends/ucx/ucp.h"

namespace crossdock {

/// Throws Error unless the status is UCS_OK.
void check(ucs_status_t status, std::string_view doing);

/// Makes a context with the devices that the user's UCX settings allow, except for TCP interfaces outside the scope.
std::shared_ptr<ucp_context> start_context(const UcpOptions& options);

}  // namespace crossdock
