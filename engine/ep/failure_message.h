#pragma once

// Turns a Failure into the error that a user sees.

#include <string>

#include "crossdock/error.h"
#include "engine/ep/protocol/shared_memory.h"

namespace crossdock::ep {

/// `transfer_error` is what went wrong with the transfers to the failed rank, or empty.
Error error_for(const Failure& failure, const Shape& shape, std::int64_t num_experts,
                const std::string& transfer_error);

}  // namespace crossdock::ep
