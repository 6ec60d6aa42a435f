#pragma once

#include "crossdock/api.h"
#include "engine/ep/format.h"
#include "engine/ep/polling.h"

namespace crossdock::ep {

/// Runs the stage on this thread.
void run_on_host(const Call& call, Stage stage, const Poll& poll);
/// Wakes the proxy.
void ring_doorbell(Desk& desk);

/// Entry points of the CUDA module, for a thread whose current device is the group's. They throw std::runtime_error.
/// Loading may wait for the device, so it comes before any kernel spins.
extern "C" CROSSDOCK_API void crossdock_load_ep();
extern "C" CROSSDOCK_API void crossdock_launch_ep(const Call& call, Stage stage, unsigned blocks, void* stream);

}  // namespace crossdock::ep
