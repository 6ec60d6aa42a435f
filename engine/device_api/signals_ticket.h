#pragma once

// A channel's signals are two arrays, and its users pass one ticket around. That is the ticket of the counted words.
// Its description names the channel's GPU, and holds the ticket of the words that peers may map.

#include <optional>
#include <string>

#include "engine/device_api/kernel_memory.h"

namespace crossdock::device_api {

std::string export_signals(Endpoint& endpoint, const KernelMemory& memory);

/// Opens a peer's ticket. Throws if `export_signals` has not made it.
Remote open_signals(Endpoint& endpoint, std::string_view ticket);

/// Returns nothing unless kernels that run at `place` can add to the peer's signals atomically.
std::optional<Loan> map_signals(Endpoint& endpoint, const Remote& signals, Place place);

}  // namespace crossdock::device_api
