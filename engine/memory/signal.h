#pragma once

#include <cstdint>

#include "crossdock/memory.h"
#include "engine/os/clock.h"

namespace crossdock {

/// Returns the word once it is at least `value`, or what it is at the deadline.
std::uint64_t await_word(std::uint64_t address, Place place, std::uint64_t value, Instant deadline);

}  // namespace crossdock
