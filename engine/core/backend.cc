#include "engine/core/backend.h"

#include "engine/os/text.h"

namespace crossdock {

Offer Backend::offer(const Buffer&, const OfferRequest& /*request*/) {
  throw Error(Fault::no_route, cat(name(), " maps no memory"));
}

std::optional<Route> Backend::reach(Approach&, const Offer&) {
  throw Error(Fault::no_route, cat(name(), " maps no memory"));
}

std::unique_ptr<Stream> Backend::dial(const Acquaintance&, const Greeting&) {
  throw Error(Fault::no_route, cat(name(), " carries no messages"));
}

std::unique_ptr<Stream> Backend::accept(const Acquaintance&, os::Fd, std::span<const os::Fd>) {
  throw Error(Fault::no_route, cat(name(), " carries no messages"));
}

}  // namespace crossdock
