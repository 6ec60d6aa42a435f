#pragma once

// Runs the protocol's stages on the calling thread.

#include "engine/ep/host/polling.h"
#include "engine/ep/protocol/calls.h"

namespace crossdock::ep {

/// A stage that waits long for a peer calls `poll`, and passes on what it throws.
void run_on_host(const DispatchCall& call, DispatchStage stage, const Poll& poll);
void run_on_host(const CombineCall& call, CombineStage stage, const Poll& poll);
void run_on_host(const ControlCall& call);

/// Wakes the proxy thread that sleeps on this mailbox.
void ring_doorbell(ProxyMailbox& mailbox);

}  // namespace crossdock::ep
