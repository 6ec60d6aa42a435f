#pragma once

// Computes a DispatchLayout on either kind of device.

#include "crossdock/api.h"
#include "engine/ep/protocol/dispatch_layout.h"

namespace crossdock::ep {

/// Fills in the layout's outputs: on the host if `device` is negative, and otherwise with one kernel on `stream`.
/// Throws std::invalid_argument if a size is out of range.
CROSSDOCK_API void compute_dispatch_layout(const DispatchLayout& layout, int device, void* stream);

}  // namespace crossdock::ep
