#include "engine/transport/backend.h"

#include "engine/os/text.h"

namespace crossdock {

MemoryHandle Backend::offer(const Buffer&, const ExportRequest& /*request*/) {
  throw Error(Fault::no_route, fmt::format("{} maps no memory", name()));
}

std::optional<Route> Backend::reach(ImportRequest&, const MemoryHandle&) {
  throw Error(Fault::no_route, fmt::format("{} maps no memory", name()));
}

std::unique_ptr<Stream> Backend::dial(const PeerInfo&, const Greeting&) {
  throw Error(Fault::no_route, fmt::format("{} carries no messages", name()));
}

std::unique_ptr<Stream> Backend::accept(const PeerInfo&, os::Fd, std::span<const os::Fd>) {
  throw Error(Fault::no_route, fmt::format("{} carries no messages", name()));
}

}  // namespace crossdock
