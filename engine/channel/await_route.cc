#include "engine/channel/await_route.h"

#include <thread>

namespace crossdock {

std::shared_ptr<const TicketRoute> await_route(const LocalEndpoint& endpoint, SendState& send,
                                               const std::shared_ptr<RemoteState>& remote, Place local, Access wanted) {
  const Duration timeout = endpoint.settings().timeout;
  for (const Instant deadline = deadline_after(timeout);; std::this_thread::sleep_for(200us)) {
    const std::scoped_lock lock(remote->peer->mutex());
    endpoint.require_open();
    if (remote->closed) throw std::invalid_argument("the remote is closed");
    if (auto route = send.tickets().confirm(remote) ? send.routes().route(remote, local, 0) : nullptr) {
      require_access(remote->grant.value().access, wanted);
      return route;
    }
    if (Clock::now() >= deadline && send.routes().last_import() != kNever) {
      throw Error(Fault::timeout,
                  fmt::format("the memory of {} was not mapped within {}", remote->peer->label(), in_seconds(timeout)));
    }
  }
}

}  // namespace crossdock
