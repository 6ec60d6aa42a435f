#pragma once

// Lists the machine's network interfaces, and picks the address on which an endpoint listens by default.

#include <string>
#include <vector>

#include "crossdock/api.h"
#include "crossdock/info.h"

namespace crossdock::os {

struct InterfaceAddress {
  std::string name;
  std::string host;  ///< It is numeric, and has no brackets.
  bool has_carrier = false;

  bool is_ipv6() const { return host.find(':') != std::string::npos; }
};

/// Returns each address that a peer could dial, of each interface that is up, in the kernel's order.
CROSSDOCK_API std::vector<InterfaceAddress> interface_addresses();

/// Returns the same addresses, with the one that peers most likely reach first. No packet is sent to find that out.
std::vector<NicInfo> interfaces();

/// Returns the interface whose first address of that family is the numeric `host`, or an empty string.
std::string interface_with_first_address(const std::string& host);

/// Returns the address that peers are most likely to reach, or loopback if there is no other.
std::string default_host(bool ipv4_only = false);

}  // namespace crossdock::os
