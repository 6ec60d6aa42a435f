#pragma once

#include <cstdint>

namespace crossdock::ep {

/// What a rank's proxy has done since the rank last joined its group.
struct ProxyStats {
  std::int64_t messages = 0;     ///< To other nodes.
  std::int64_t bytes = 0;        ///< Of those messages, with their headers and routing.
  std::int64_t nic_targets = 0;  ///< The ranks to which the proxy now writes straight through a NIC.
  std::int64_t failovers = 0;    ///< How often the channel to a rank has failed.
  std::int64_t heartbeats = 0;   ///< With the replies to those of other ranks.
};

}  // namespace crossdock::ep
