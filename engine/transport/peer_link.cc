#include "engine/transport/peer_link.h"

#include <utility>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {

std::vector<std::string> PeerLink::condition() const {
  if (!outage_) return {};
  return {fmt::format("the {} path is down: {}", path(), outage_->what())};
}

void PeerLink::go_down(const Error& why) {
  outage_ = why;
  peer().set_last_failure(fmt::format("{}: {}", transport(), why.what()));
  peer().warn(fmt::format("{} to {} is down ({}); transfers take the next transport, if there is one, until it is back",
                          transport(), peer().label(), why.what()));
  host_.link_changed();
}

void PeerLink::come_up() {
  if (!std::exchange(outage_, std::nullopt)) return;
  log(LogLevel::info, fmt::format("{} to {} is back", transport(), peer().label()));
  host_.link_changed();
}

}  // namespace crossdock
