#pragma once

// The wire version, which two processes must share in order to talk.

#include <cstdint>

namespace crossdock {

/// The version of everything that one process sends to another: tickets, frames, shared layouts, manifests, and the
/// messages of the directory, hand-offs and process groups. Any change to any of them raises it, and a peer of another
/// version is refused.
inline constexpr std::uint32_t kWireVersion = 4;

}  // namespace crossdock
