#include "engine/initiator/silence_check.h"

#include <algorithm>

#include "engine/os/log.h"

namespace crossdock {
namespace {

// Each probe is kept for a quarter of the timeout, or 8 s at most, so that it can cross a slow network.
constexpr std::size_t kMaxProbes = 8;
constexpr int kPollsPerProbe = 4;

Instant silence_cutoff(const Pairing& pairing, Instant now) { return now - stall_limit(pairing.endpoint().settings()); }

/// The session that calls take, or will take once it is ready.
const Session* control_session(const Pairing& pairing) {
  return pairing.session() ? pairing.session().get() : pairing.dialled_session().get();
}

}  // namespace

bool SilenceCheck::is_needed(Pairing& pairing, const Failover& failover, Instant now) {
  const Session* session = control_session(pairing);
  if (pairing.dead() || (session && session->info().local)) return false;
  const Instant cutoff = silence_cutoff(pairing, now);
  if (session && std::max({pairing.client().awaited_since(), session->created(), session->last_heard()}) < cutoff) {
    return true;
  }
  return std::ranges::any_of(failover.links(),
                             [&](const auto& entry) { return entry.second->silent_since() < cutoff; });
}

SilenceCheck::SilenceCheck(Pairing& pairing, const Failover& failover)
    : Task(pairing.peer().context().loop),
      peer_(pairing.peer().shared_from_this()),
      pairing_(pairing),
      failover_(failover),
      interval_(std::clamp<Duration>(pairing.endpoint().settings().timeout / 32, 4ms, 1s)),
      began_(Clock::now()),
      next_dial_(began_ + interval_ / kPollsPerProbe) {
  // The reply to a call may be slow for good reasons, but the reply to a ping is not.
  if (pairing.session()) pairing.session()->send(FrameKind::ping, ping());
}

std::string SilenceCheck::ping() const { return Writer().put(peer_->incarnation()).take(); }

os::Next SilenceCheck::step() {
  const std::scoped_lock lock(peer_->mutex());
  const Instant now = Clock::now();
  if (!is_needed(pairing_, failover_, now) || now - began_ > pairing_.endpoint().settings().timeout) {
    return os::Next::finished();
  }
  if (replied_ == kNever) {
    if (now >= next_dial_) dial(now);
    poll(now);
  } else if (now - replied_ >= interval_ / 2) {  // A peer that has just been resumed has caught up by now.
    replace_connections(now);
    return os::Next::finished();
  }
  return os::Next::at(now + interval_ / kPollsPerProbe);
}

void SilenceCheck::dial(Instant now) {
  next_dial_ = now + interval_;
  if (probes_.size() == kMaxProbes) probes_.pop_front();
  try {
    probes_.push_back({FramedStream(std::make_unique<SocketStream>(peer_->tcp_paths())), now});
    probes_.back().stream.queue(preamble() + frame(FrameKind::ping, ping()));
  } catch (const std::exception& error) {
    log(LogLevel::debug, fmt::format("cannot ping {}: {}", peer_->label(), error.what()));
  }
}

void SilenceCheck::poll(Instant now) {
  std::erase_if(probes_, [&](Probe& probe) {
    try {
      probe.stream.flush();
      const std::optional<Frame> reply = probe.stream.receive(0, true);
      if (reply && reply->kind == FrameKind::pong) {
        dialled_ = probe.dialled;
        replied_ = now;
      }
      return reply.has_value();
    } catch (const Error&) {
      return true;  // Even a refusal says little: the peer may have dialled from where this endpoint can't dial it.
    }
  });
}

void SilenceCheck::replace_connections(Instant now) {
  log(LogLevel::debug, fmt::format("replacing the silent connections to {}", peer_->label()));
  const Session* session = control_session(pairing_);
  if (session && session->last_heard() < began_) pairing_.reconnect(dialled_);
  for (const auto& [factory, link] : failover_.links()) link->replace_silent(silence_cutoff(pairing_, now));
}

}  // namespace crossdock
