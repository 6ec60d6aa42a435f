#include "engine/transport/peer_link.h"

#include "engine/endpoint/engine.h"
#include "engine/os/log.h"

namespace crossdock {
namespace {

constexpr Duration kShortestPause = 100ms;
constexpr Duration kLongestPause = 3s;
constexpr Duration kLongestPenalty = 30s;

}  // namespace

void Backoff::strike() {
  const Instant now = Clock::now();
  const bool forgiven = now - last_strike_ > 2 * kLongestPenalty;
  penalty_ = forgiven ? kShortestPause : std::clamp(2 * penalty_, kShortestPause, kLongestPenalty);
  last_strike_ = now;
  pause_ = {};
  due_ = now + penalty_;
}

void Backoff::miss(Duration timeout) {
  pause_ = std::clamp(2 * pause_, kShortestPause, std::clamp(timeout / 10, kShortestPause, kLongestPause));
  due_ = Clock::now() + pause_;
}

std::vector<std::string> PeerLink::condition() const {
  if (!outage_) return {};
  return {fmt::format("the {} path is down: {}", path(), outage_->what())};
}

void PeerLink::go_down(const Error& why) {
  outage_ = why;
  peer_.trouble = fmt::format("{}: {}", transport(), why.what());
  peer_.warn(fmt::format("{} to {} is down ({}); transfers take the next transport, if there is one, until it is back",
                         transport(), peer_.label(), why.what()));
  publish();
}

void PeerLink::come_up() {
  if (!std::exchange(outage_, std::nullopt)) return;
  log(LogLevel::info, fmt::format("{} to {} is back", transport(), peer_.label()));
  publish();
}

void PeerLink::publish() {
  peer_.down = 0;
  for (const auto& [key, link] : peer_.links) {
    if (link->outage()) peer_.down |= peer_.core->only(link->backend());
  }
  peer_.core->transfers.stir(peer_);
}

void resume_links(PeerState& peer) {
  for (const auto& [key, link] : peer.links) link->resume();
}

void tend_links(PeerState& peer, Instant now) {
  for (const auto& [key, link] : peer.links) link->tend(now);
}

}  // namespace crossdock
