#pragma once

#include "backends/libfabric/provider.h"
#include "engine/os/executor.h"

namespace crossdock::libfabric {

/// Makes a Nic of a device. `threads` make progress for its queue pairs, and their steps may block to register memory.
std::shared_ptr<Nic> make_nic(std::shared_ptr<Device> device, std::shared_ptr<os::Executor> threads);

}  // namespace crossdock::libfabric
