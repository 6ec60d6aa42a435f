#pragma once

// Registers a channel's sources with its NICs. These block, and throw if the NICs can't reach the memory.

#include "engine/channel/channel_state.h"

namespace crossdock {

/// Returns the keys of the buffer that holds the source. The nearest NICs are asked for keys, and those in `also`.
std::shared_ptr<const Keys> register_source(const LocalEndpoint& endpoint, NicSet& nics, const Span& source,
                                            NicMask also = 0);

KeyTable source_keys(const LocalEndpoint& endpoint, NicSet& nics, std::size_t nic, const Span& source);

}  // namespace crossdock
