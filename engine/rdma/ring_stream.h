#pragma once

#include <functional>
#include <memory>

#include "engine/rdma/nic.h"
#include "engine/stream/pipe.h"

namespace crossdock {

/// A pipe in which each end writes into a ring of the other's. `failed` is called if the NIC reports a failure,
/// or if the pipe ends with nothing heard.
std::unique_ptr<Pipe> make_ring_pipe(Nic& nic, std::function<void()> failed);

}  // namespace crossdock
