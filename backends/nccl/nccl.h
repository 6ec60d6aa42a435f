#pragma once

// The `nccl` transport, from GPU memory to GPU memory. The headers of messages go over sockets. Kernels pack the data
// into staging buffers on the GPU, which one NCCL communicator for each peer carries.

#include "engine/transport/backend.h"

namespace crossdock {

std::string nccl_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_nccl(const BackendContext& context);
bool nccl_only_sockets(const Settings& settings);

}  // namespace crossdock
