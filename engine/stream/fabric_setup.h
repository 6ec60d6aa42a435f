#pragma once

// Connects the two ends of a FabricStream. A socket to the peer's listener carries their addresses. The socket then
// stays open, so that each end learns when the other has gone.

#include "engine/stream/stream_backend.h"

namespace crossdock {

/// Makes one end of a stream, given the parameters that the dialler chose. It may block, because each end is made,
/// connected and destroyed on the connect pool.
using FabricStreamFactory = std::function<std::unique_ptr<FabricStream>(std::string_view)>;

/// These two return at once. The stream moves no bytes until its ends have connected.
std::unique_ptr<Stream> dial_fabric(os::Executor& connect_pool, const Greeting& greeting, std::string parameters,
                                    FabricStreamFactory factory);
std::unique_ptr<Stream> accept_fabric(os::Executor& connect_pool, FramedStream socket, FabricStreamFactory factory);

}  // namespace crossdock
