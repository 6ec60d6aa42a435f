#pragma once

// The endpoints of this process, which `all_stats` reports.

#include "crossdock/endpoint.h"

namespace crossdock {

void list_endpoint(const Endpoint& endpoint);
void unlist_endpoint(const Endpoint& endpoint);

}  // namespace crossdock
