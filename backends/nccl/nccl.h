#pragma once

// The `nccl` transport, from GPU memory to GPU memory. The headers of messages go over sockets. Kernels pack the data
// into staging buffers on the GPU, which one NCCL communicator for each peer carries.

#include "engine/os/fabrics.h"
#include "engine/transport/backend.h"

namespace crossdock {

std::string nccl_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_nccl(const BackendContext& context);

/// Whether NCCL would send over TCP. TCPX is plain TCP too, though its NICs reach GPU memory.
bool nccl_only_sockets(const os::Fabrics& fabrics);

}  // namespace crossdock
