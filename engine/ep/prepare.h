#pragma once

// Checks a caller's call against the group's limits, and fills in the fields that follow from them. Each function
// throws std::invalid_argument before anything has been sent, so the group stays usable.

#include "engine/ep/buffer_layout.h"
#include "engine/ep/protocol/calls.h"

namespace crossdock::ep {

Shape shape_for(const BufferLayout& layout, const Routing& routing);
/// The expert ids are checked here only `on_host`. On a GPU, the kernel checks them.
void prepare(DispatchCall& call, const BufferLayout& layout, const Routing& routing, bool on_host);
void prepare(CombineCall& call, const BufferLayout& layout, const Routing& routing);

}  // namespace crossdock::ep
