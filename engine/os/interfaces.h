#pragma once

#include <string>
#include <vector>

#include "crossdock/info.h"

namespace crossdock::os {

/// Each address of each interface that is up, the best for peers first. Sends nothing.
std::vector<NicInfo> interfaces();

/// The address that peers are most likely to reach; loopback if there is no other.
std::string default_host(bool ipv4_only = false);

}  // namespace crossdock::os
