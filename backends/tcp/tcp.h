#pragma once

#include "engine/transport/backend.h"

namespace crossdock {

std::unique_ptr<Backend> make_tcp(const BackendContext& context);

}  // namespace crossdock
