#pragma once

// Runs the protocol's stages on the calling thread.

#include "engine/ep/host/polling.h"
#include "engine/ep/protocol/calls.h"

namespace crossdock::ep {

/// A stage calls this when it has stored a command, a failure or a mask for the proxy.
using WakeProxy = std::function<void()>;

/// A stage that waits long for a peer calls `poll`, and passes on what it throws.
void run_on_host(const DispatchCall& call, const Iteration& iteration, const Poll& poll, const WakeProxy& wake_proxy);
void run_on_host(const CombineCall& call, const Iteration& iteration, const Poll& poll, const WakeProxy& wake_proxy);
void run_on_host(const ControlCall& call, const Poll& poll, const WakeProxy& wake_proxy);

}  // namespace crossdock::ep
