#include "engine/initiator/deadlines.h"

#include "engine/endpoint/engine.h"
#include "engine/initiator/failover.h"
#include "engine/initiator/silence_check.h"

namespace crossdock {
namespace {

// A tick this late means that this process was stopped, and the silence was its own.
constexpr Duration kSurelyFrozen = 250ms;

bool is_moving(const TransferState& operation) { return operation.unmoved > 0; }

bool is_behind_strays(const TransferState& operation) {
  return operation.parked && operation.changes_peer() && operation.peer->stray_writes > 0;
}

Instant last_progress(const TransferState& operation) {
  const PeerState& peer = *operation.peer;
  Instant oldest = kNever;
  if (is_behind_strays(operation)) {
    for (const auto& [key, link] : peer.links) oldest = std::min(oldest, link->progress_of_strays());
    return oldest;
  }
  if (operation.awaits_outage) return {};  // the answers to a link's trials bring it no nearer
  if (operation.parked) return std::max(peer.calls.last_answer(), peer.imported);
  if (!is_moving(operation)) return peer.calls.last_answer();
  for (const auto& sub_transfer : operation.sub_transfers) {
    if (sub_transfer->unmoved > 0) oldest = std::min(oldest, sub_transfer->link->last_progress(*sub_transfer));
  }
  return oldest;
}

}  // namespace

Deadlines::Deadlines(Core& core)
    : core_(core),
      interval_(std::clamp<Duration>(core.settings.timeout / 10, 1ms, 100ms)),
      ticker_(std::make_shared<os::FunctionTask>(core.loop, [this] { return tick(); })) {}

void Deadlines::watch() {
  watched_ = true;
  if (due_ != kNever) return;
  due_ = Clock::now();
  ticker_->wake();
}

void Deadlines::watch(PeerState& peer) {
  called_.insert(peer.shared_from_this());
  watch();
}

os::Next Deadlines::tick() {
  const std::scoped_lock lock(core_.mutex);
  const Instant now = Clock::now();
  if (now - due_ > std::max(kSurelyFrozen, core_.settings.timeout / 2)) thawed_ = now;
  if (const Instant cutoff = now - core_.settings.timeout; thawed_ < cutoff) {
    expire_transfers(cutoff);
    expire_calls(cutoff);
  }
  tend(now);
  std::erase_if(called_, [](const auto& peer) { return !peer->calls.busy(); });
  // One more tick after the work has ended, or a stream of short transfers would wake this task for each.
  const bool idle = core_.transfers.active().empty() && called_.empty();
  due_ = idle && !std::exchange(watched_, false) ? kNever : now + interval_;
  return os::Next::at(due_);
}

void Deadlines::tend(Instant now) {
  if (now - thawed_ < std::min<Duration>(core_.settings.timeout / 2, 1s)) return;
  std::unordered_set<std::shared_ptr<PeerState>> busy;
  for (const auto& operation : core_.transfers.active()) {
    if (!operation->peer->links.empty()) busy.insert(operation->peer);
  }
  for (const auto& peer : busy) {
    tend_links(*peer, now);
    check_silence(peer, now);
  }
  for (const auto& peer : called_) check_silence(peer, now);
}

void Deadlines::check_silence(const std::shared_ptr<PeerState>& peer, Instant now) {
  if (!SilenceCheck::is_needed(*peer, now) || !checked_.insert(peer.get()).second) return;
  std::make_shared<os::FunctionTask>(core_.loop, [this, peer, check = std::make_shared<SilenceCheck>(peer)] {
    const std::scoped_lock lock(core_.mutex);
    const os::Next next = check->step();
    if (next.kind == os::Next::Kind::finished) checked_.erase(peer.get());
    return next;
  })->wake();
}

Error Deadlines::silence(const PeerState& peer) const {
  return {Fault::timeout,
          fmt::format("the peer, at {}, made no progress for {}{}; it may be stopped, overloaded or cut off",
                      printable(peer.address), in_seconds(core_.settings.timeout),
                      peer.trouble.empty() ? "" : fmt::format(" ({})", peer.trouble))};
}

void Deadlines::expire_transfers(Instant cutoff) {
  std::vector<std::shared_ptr<TransferState>> stalled;
  for (const auto& operation : core_.transfers.active()) {
    const bool waits_for_peer = operation->stage != TransferState::Stage::held && !operation->ending();
    if (waits_for_peer && std::max(operation->since, last_progress(*operation)) < cutoff) stalled.push_back(operation);
  }
  std::unordered_set<std::shared_ptr<PeerState>> silent;
  std::unordered_set<std::shared_ptr<PeerState>> jammed;
  for (const auto& operation : stalled) {
    const std::shared_ptr<PeerState> peer = operation->peer;
    if (!operation->awaits_outage)
      (is_moving(*operation) || is_behind_strays(*operation) ? jammed : silent).insert(peer);
    core_.transfers.fail(*operation, silence(*peer));
  }
  // The connection may be what is dead, so later transfers get a new one.
  for (const auto& peer : jammed) {
    interrupt_links(*peer);
    resume_links(*peer);
  }
  for (const auto& peer : silent) core_.connections.reconnect(*peer, cutoff);
}

void Deadlines::expire_calls(Instant cutoff) {
  for (const auto& peer : std::vector(called_.begin(), called_.end())) {
    if (peer->calls.last_answer() < cutoff && peer->calls.fail_older(cutoff, silence(*peer))) {
      core_.connections.reconnect(*peer, cutoff);
    }
  }
}

}  // namespace crossdock
