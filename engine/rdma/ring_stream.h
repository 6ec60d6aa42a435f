#pragma once

// A byte stream over one queue pair, for the "packed" path.

#include <functional>
#include <memory>

#include "engine/rdma/nic.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// Each end of the stream writes into a ring in the other's memory. `on_failure` is called if the NIC reports a
/// failure, or if the stream is destroyed before anything has come from the other end.
/// `ring_bytes` is a power of two, and the same at both ends.
std::unique_ptr<FabricStream> make_ring_stream(Nic& nic, std::uint32_t ring_bytes, std::function<void()> on_failure);

}  // namespace crossdock
