#pragma once

#include <functional>
#include <memory>

#include "engine/core/backend.h"
#include "engine/core/messages/pipe.h"

namespace crossdock {

/// A stream over a pipe. A socket carries the cards, and then shows whether the other end is still there.
///
/// The dialler's `note` tells the other end which pipe to make. If either can't, the stream throws `no_route`.
std::unique_ptr<Stream> dial_pipe(const Acquaintance& peer, const Greeting& greeting, std::string_view note,
                                  const std::function<std::unique_ptr<Pipe>()>& make);
std::unique_ptr<Stream> accept_pipe(os::Fd socket, std::function<std::unique_ptr<Pipe>(std::string_view note)> make);

}  // namespace crossdock
