#pragma once

// What the plugin needs to know of the machine's NICs. `crossdock::info` has the same facts, but it loads every
// transport's library, and NCCL among them.

#include <optional>
#include <string>

#include "crossdock/endpoint.h"

namespace crossdock::nccl_net {

/// Returns the address of the first interface that NCCL_SOCKET_IFNAME allows, which NCCL's own bootstrap uses too.
/// Returns nothing if that variable is unset, or if CROSSDOCK_LISTEN is set.
std::optional<std::string> address_chosen_for_nccl();

/// Returns the first address of the endpoint without its port, as `listen` takes it.
std::string host_of(const Endpoint& endpoint);

/// Returns the sum of the endpoint's RDMA ports' speeds, or else the speed of its interface, or else 0.
int megabits_per_second(const Endpoint& endpoint);

}  // namespace crossdock::nccl_net
