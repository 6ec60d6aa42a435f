#pragma once

// Makes a backend out of some NICs. engine/rdma/nic.h says what each NIC must do.

#include "engine/rdma/nic_set.h"

namespace crossdock {

/// The backend reads and writes registered memory one-sidedly. It packs tiny blocks, and GPU memory that the NICs can't
/// reach, into messages. `name` must be a string literal, and there must be from 1 to kMaxNics ports, of which one at
/// least is active.
std::unique_ptr<Backend> make_nic_backend(std::string_view name, const BackendContext& context, std::vector<Port> ports,
                                          NicSet::DistanceFunction distances_to);

/// Returns null unless `make_nic_backend` made the backend.
NicSet* nics_of(Backend& backend);

}  // namespace crossdock
