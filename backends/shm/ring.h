#pragma once

// A stream through two rings in shared memory, one for each direction. A local socket wakes a side that sleeps, and
// tells each side when the other has gone.

#include <memory>

#include "engine/transport/backend.h"

namespace crossdock {

/// Makes the shared file of the rings, and sends it with the greeting.
std::unique_ptr<Stream> dial_ring(const Greeting& greeting);
std::unique_ptr<Stream> accept_ring(os::Fd socket, const os::Fd& file);

}  // namespace crossdock
