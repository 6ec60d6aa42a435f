#pragma once

#include "engine/core/backend.h"

namespace crossdock {

std::unique_ptr<Backend> make_tcp(const BackendContext& context);

}  // namespace crossdock
