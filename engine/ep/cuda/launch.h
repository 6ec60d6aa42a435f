#pragma once

// The entry points of the CUDA module, which the library looks up by name once it has loaded that module.
//
// The calling thread's current device must be the group's. Each function throws std::runtime_error if CUDA fails.

#include "crossdock/api.h"
#include "engine/ep/protocol/calls.h"
#include "engine/ep/protocol/dispatch_layout.h"

namespace crossdock::ep {

struct Launch {
  unsigned blocks;
  void* stream;
  bool may_start_early;  ///< What `crossdock_load_ep` has returned for the device.
};

extern "C" {

/// Loads the kernels of a group. Loading may wait for the device, so it must happen before any kernel waits for a peer.
/// Returns whether a kernel may start before the stream's previous one has ended.
CROSSDOCK_API bool crossdock_load_ep();

CROSSDOCK_API void crossdock_launch_dispatch(const DispatchCall& call, const Iteration& iteration, const Launch& where);
CROSSDOCK_API void crossdock_launch_combine(const CombineCall& call, const Iteration& iteration, const Launch& where);
CROSSDOCK_API void crossdock_launch_control(const ControlCall& call, void* stream);
CROSSDOCK_API void crossdock_launch_dispatch_layout(const DispatchLayout& layout, void* stream);

}  // extern "C"
}  // namespace crossdock::ep
