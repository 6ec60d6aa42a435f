#pragma once

// Waits for a signal word in host or GPU memory.

#include <cstdint>

#include "crossdock/memory.h"
#include "engine/os/clock.h"

namespace crossdock {

/// Returns the word once it is at least `value`. At the deadline, returns the word as it is then.
std::uint64_t wait_for_word(std::uint64_t address, Place place, std::uint64_t value, Instant deadline);

}  // namespace crossdock
