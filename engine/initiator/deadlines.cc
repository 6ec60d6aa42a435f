#include "engine/initiator/deadlines.h"

#include <algorithm>

#include "engine/initiator/silence_check.h"

namespace crossdock {

void Deadlines::check(const Tick& tick) {
  const Duration timeout = pairing_.endpoint().settings().timeout;
  if (const Instant cutoff = tick.now - timeout; tick.resumed < cutoff) {
    expire_transfers(cutoff);
    expire_calls(cutoff);
  }
  // After this process has been stopped, its connections get a moment to catch up.
  if (tick.now - tick.resumed >= std::min<Duration>(timeout / 2, 1s)) check_connections(tick.now);
}

bool Deadlines::waits_for_stray_writes(const PeerTransfer& transfer) const {
  return transfer.suspended && transfer.changes_peer() && failover_.has_stray_writes();
}

Instant Deadlines::last_progress(const PeerTransfer& transfer) const {
  Instant oldest = kNever;
  if (waits_for_stray_writes(transfer)) {
    for (const auto& [factory, link] : failover_.links()) oldest = std::min(oldest, link->progress_of_strays());
    return oldest;
  }
  if (transfer.awaits_outage) return {};  // The replies to a link's probes bring the transfer no nearer.
  const Instant last_reply = pairing_.client().last_progress();
  if (transfer.suspended) return std::max({last_reply, routes_.last_import(), tickets_.last_refusal()});
  if (transfer.unreported == 0) return last_reply;
  for (const auto& part : transfer.sub_transfers) {
    if (part->unreported > 0) oldest = std::min(oldest, part->link->last_progress(*part));
  }
  return oldest;
}

Error Deadlines::no_progress() const {
  const PeerState& peer = pairing_.peer();
  const std::string cause = peer.last_failure().empty() ? "" : fmt::format(" ({})", peer.last_failure());
  return {Fault::timeout,
          fmt::format("the peer, at {}, made no progress for {}{}; it may be stopped, overloaded or cut off",
                      printable(peer.address()), in_seconds(pairing_.endpoint().settings().timeout), cause)};
}

void Deadlines::expire_transfers(Instant cutoff) {
  PeerTransfers stalled;
  for (const auto& transfer : active_.all()) {
    const bool waits_for_peer = transfer->stage != PeerTransfer::Stage::held && !transfer->ending();
    if (waits_for_peer && std::max(transfer->waiting_since, last_progress(*transfer)) < cutoff)
      stalled.push_back(transfer);
  }

  bool link_stalled = false;
  bool session_stalled = false;
  for (const auto& transfer : stalled) {
    if (!transfer->awaits_outage) {
      (transfer->unreported > 0 || waits_for_stray_writes(*transfer) ? link_stalled : session_stalled) = true;
    }
    transfer->driver.fail(*transfer, no_progress());
  }

  // The connection may be what is dead, so later transfers get a new one.
  if (link_stalled) {
    failover_.interrupt_links(false);
    failover_.resume_links();
  }
  if (session_stalled) pairing_.reconnect(cutoff);
}

void Deadlines::expire_calls(Instant cutoff) {
  RpcClient& calls = pairing_.client();
  if (calls.busy() && calls.last_progress() < cutoff && calls.fail_older(cutoff, no_progress()))
    pairing_.reconnect(cutoff);
}

void Deadlines::check_connections(Instant now) {
  const bool has_transfers = !active_.all().empty();
  if (has_transfers) failover_.progress_links(now);
  if (!has_transfers && !pairing_.client().busy()) return;
  if (!silence_check_.expired() || !SilenceCheck::is_needed(pairing_, failover_, now)) return;
  const auto check = std::make_shared<SilenceCheck>(pairing_, failover_);
  silence_check_ = check;
  check->wake();
}

}  // namespace crossdock
