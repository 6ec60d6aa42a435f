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

/// Whether peers may store and read rows in this rank's pool. They can only if all ranks map each other's memory, and
/// all know every count, which ranks that may disagree on who is masked do not.
inline bool allows_in_place(const Shape& shape) { return shape.nodes == 1 && !shape.mask_failures; }

}  // namespace crossdock::ep
