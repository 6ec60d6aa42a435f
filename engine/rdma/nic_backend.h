#pragma once

#include "engine/rdma/nic_set.h"

namespace crossdock {

/// The backend of some NICs. Registered memory is read and written one-sidedly. Tiny blocks, and GPU memory that the
/// NICs can't reach, are packed into messages.
std::unique_ptr<Backend> make_nic_backend(std::string_view name, const BackendContext& context, std::vector<Port> ports,
                                          NicSet::Measure measure);

}  // namespace crossdock
