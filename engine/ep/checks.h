#pragma once

// Checks on sizes and names. Each throws std::invalid_argument, with a message for the user.

#include <cstdint>
#include <string>

#include "engine/ep/protocol/shape.h"

namespace crossdock::ep {

void require_within(const char* name, std::int64_t value, std::int64_t least, std::int64_t most);
void require_experts_divide(std::int64_t experts, std::int64_t ranks);
Element element_named(const std::string& dtype);

}  // namespace crossdock::ep
