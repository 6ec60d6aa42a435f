#pragma once

#include <string>
#include <vector>

#include "crossdock/info.h"

namespace crossdock::os {

/// Each address of each interface that is up, the best for peers first. Sends nothing.
std::vector<NicInfo> interfaces();

/// The interface whose first address, of that family, is this numeric host. Empty if there is none.
std::string interface_led_by(const std::string& host);

/// The address that peers are most likely to reach; loopback if there is no other.
std::string default_host(bool ipv4_only = false);

}  // namespace crossdock::os
