#pragma once

#include <memory>

#include "engine/transport/backend.h"

namespace crossdock {

/// A stream through two rings in shared memory. The local socket wakes a sleeper, and tells when the peer has gone.
std::unique_ptr<Stream> dial_ring(const os::Address& address, const std::string& greeting);
std::unique_ptr<Stream> accept_ring(os::Fd socket, const os::Fd& file);

}  // namespace crossdock
