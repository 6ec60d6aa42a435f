#pragma once

// The `cuda_ipc` transport: the holder maps the owner's GPU or pinned memory, and copies it with a kernel.

#include "engine/transport/backend.h"

namespace crossdock {

std::unique_ptr<Backend> make_cuda_ipc(const BackendContext& context);
std::string cuda_ipc_unavailable_reason(const Settings& settings, bool thorough);

}  // namespace crossdock
