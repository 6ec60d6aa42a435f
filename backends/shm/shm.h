#pragma once

// The `shm` transport, for peers on one host. The holder maps the owner's memory if it can, or else uses cross-memory
// calls. If neither works, the data goes as messages through rings in shared memory.

#include "engine/transport/backend.h"

namespace crossdock {

std::unique_ptr<Backend> make_shm(const BackendContext& context);

}  // namespace crossdock
