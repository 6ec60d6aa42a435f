#pragma once

#include "engine/transport/backend.h"

namespace crossdock {

std::unique_ptr<Backend> make_cuda_ipc(const BackendContext& context);
std::string cuda_ipc_unavailable_reason(const Settings& settings, bool thorough);

}  // namespace crossdock
