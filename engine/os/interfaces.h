#pragma once

// Lists the machine's network interfaces, and picks the address on which an endpoint listens by default.

#include <string>
#include <vector>

#include "crossdock/info.h"

namespace crossdock::os {

/// Returns each address of each interface that is up. The address that peers most likely reach comes first. No packet
/// is sent to find that out.
std::vector<NicInfo> interfaces();

/// Returns the interface whose first address of that family is the numeric `host`, or an empty string.
std::string interface_with_first_address(const std::string& host);

/// Returns the address that peers are most likely to reach, or loopback if there is no other.
std::string default_host(bool ipv4_only = false);

}  // namespace crossdock::os
