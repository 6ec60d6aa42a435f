#pragma once

#include <functional>
#include <memory>

#include "engine/rdma/nic.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// A stream in which each end writes into a ring of the other's. `failed` is called if the NIC reports a failure,
/// or if the stream ends with nothing heard.
std::unique_ptr<FabricStream> make_ring_stream(Nic& nic, std::function<void()> failed);

}  // namespace crossdock
