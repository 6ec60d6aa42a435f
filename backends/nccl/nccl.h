#pragma once

#include "engine/transport/backend.h"

namespace crossdock {

std::string nccl_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_nccl(const BackendContext& context);

}  // namespace crossdock
