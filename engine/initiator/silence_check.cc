#include "engine/initiator/silence_check.h"

#include "engine/endpoint/engine.h"
#include "engine/os/log.h"

namespace crossdock {
namespace {

// Each probe is kept for a quarter of the timeout, or 8 s, so that it can cross a slow network.
constexpr std::size_t kMaxProbes = 8;
constexpr int kPollsPerProbe = 4;

Instant cutoff_of(const PeerState& peer, Instant now) { return now - stall_limit(peer.core->settings); }

/// The connection that our calls take, or will take.
const Session* control_of(const PeerState& peer) { return peer.session ? peer.session.get() : peer.outgoing.get(); }

}  // namespace

bool SilenceCheck::is_needed(const PeerState& peer, Instant now) {
  const Session* control = control_of(peer);
  if (peer.departed || (control && control->acquaintance().local)) return false;
  const Instant cutoff = cutoff_of(peer, now);
  if (control && std::max({peer.calls.awaited_since(), control->born(), control->last_heard()}) < cutoff) return true;
  return std::ranges::any_of(peer.links, [&](const auto& link) { return link.second->silent_since() < cutoff; });
}

SilenceCheck::SilenceCheck(std::shared_ptr<PeerState> peer)
    : peer_(std::move(peer)),
      interval_(std::clamp<Duration>(peer_->core->settings.timeout / 32, 4ms, 1s)),
      began_(Clock::now()),
      next_dial_(began_ + interval_ / kPollsPerProbe) {
  // The answer to a call may be slow for good reasons, but that to a ping is not.
  if (peer_->session) peer_->session->send(FrameKind::ping, Writer().put(peer_->incarnation).bytes());
}

os::Next SilenceCheck::step() {
  const Instant now = Clock::now();
  if (!is_needed(*peer_, now) || now - began_ > peer_->core->settings.timeout) return os::Next::finished();
  if (answered_ == kNever) {
    if (now >= next_dial_) dial(now);
    poll(now);
  } else if (now - answered_ >= interval_ / 2) {  // a peer that has just been resumed has caught up by now
    replace_connections(now);
    return os::Next::finished();
  }
  return os::Next::at(now + interval_ / kPollsPerProbe);
}

void SilenceCheck::dial(Instant now) {
  next_dial_ = now + interval_;
  if (probes_.size() == kMaxProbes) probes_.pop_front();
  try {
    probes_.push_back({FramedStream(os::Address::parse(peer_->address, false).dial()), now});
    probes_.back().channel.queue(preamble() + frame(FrameKind::ping, Writer().put(peer_->incarnation).bytes()));
  } catch (const std::exception& error) {
    log(LogLevel::debug, fmt::format("cannot ping {}: {}", peer_->label(), error.what()));
  }
}

void SilenceCheck::poll(Instant now) {
  std::erase_if(probes_, [&](Probe& probe) {
    try {
      probe.channel.flush();
      const std::optional<Frame> answer = probe.channel.receive(0, true);
      if (answer && answer->kind == FrameKind::pong) {
        dialled_ = probe.dialled;
        answered_ = now;
      }
      return answer.has_value();
    } catch (const Error&) {
      return true;  // not even a refusal says much: the peer may have dialled us from where we can't dial it
    }
  });
}

void SilenceCheck::replace_connections(Instant now) {
  log(LogLevel::debug, fmt::format("replacing the silent connections to {}", peer_->label()));
  const Session* control = control_of(*peer_);
  if (control && control->last_heard() < began_) peer_->core->connections.reconnect(*peer_, dialled_);
  const Instant cutoff = cutoff_of(*peer_, now);
  for (const auto& [key, link] : peer_->links) link->replace_silent(cutoff);
}

}  // namespace crossdock
