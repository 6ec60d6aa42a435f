#pragma once

#include "engine/transport/backend.h"

namespace crossdock {

std::string ucx_unavailable_reason(const Settings& settings, bool thorough);
std::unique_ptr<Backend> make_ucx(const BackendContext& context);

}  // namespace crossdock
