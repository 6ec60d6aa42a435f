#pragma once

// Streams over pipes. A socket carries their cards, and then only tells when the other end has gone.

#include "engine/stream/pipe.h"
#include "engine/stream/stream_backend.h"

namespace crossdock {

/// Given the dialler's note. It may block: a pipe is made, joined and destroyed on `connect_pool`.
using PipeMaker = std::function<std::unique_ptr<Pipe>(std::string_view)>;

std::unique_ptr<Stream> dial_pipe(os::Executor& connect_pool, const PeerInfo& peer, const Greeting& greeting,
                                  std::string note, PipeMaker make);
std::unique_ptr<Stream> accept_pipe(os::Executor& connect_pool, os::Fd socket, PipeMaker make);

}  // namespace crossdock
