#include "bindings/nixl/prepared.h"

#include "bindings/nixl/status.h"

namespace crossdock::nixl {

Prepared::Prepared(Endpoint& endpoint, const Registry& registry, Plan plan, Peer peer)
    : endpoint_(endpoint), registry_(registry), plan_(std::move(plan)), peer_(std::move(peer)), spans_(plan_.spans()) {}

Status Prepared::post(Operation operation, std::optional<std::string> notification) {
  if (status() == Status::in_progress) return Status::repost_active;
  operation_ = operation;
  notification_ = std::move(notification);
  newest_ = registry_.newest();
  if (spans_.first.nbytes() == 0 && !notification_) return outcome_ = Status::success;
  outcome_ = Status::backend;  // unless it is posted
  avoid_dropped();
  start();
  outcome_ = Status::in_progress;
  return status();
}

Status Prepared::status() {
  if (outcome_ != Status::in_progress || !transfer_->done()) return outcome_;
  if (!transfer_->error()) return outcome_ = Status::success;
  outcome_ = Status::backend;  // if this throws
  return outcome_ = recover(Error(*transfer_->error()));
}

void Prepared::cancel() {
  if (transfer_) transfer_->cancel();
  for (const auto& [target, read] : probes_) read.cancel();
}

bool Prepared::avoid_dropped() {
  if (!plan_.avoid_dropped(registry_, newest_)) return false;
  spans_ = plan_.spans();
  return true;
}

void Prepared::start() {
  const auto& [local, remote] = spans_;
  if (local.nbytes() == 0) {
    transfer_ = endpoint_.notify(peer_, *notification_);
  } else if (operation_ == Operation::write) {
    transfer_ = endpoint_.write(local, remote, {.notify = notification_});
  } else {
    transfer_ = endpoint_.read(remote, local, {.notify = notification_});
  }
}

// A refused transfer has sent no notification. One that closing its region has cancelled may have, so it is not
// repeated.
Status Prepared::recover(const Error& error) {
  if (error.fault() == Fault::access_denied) {
    if (probes_.empty()) probe();
    if (!std::ranges::all_of(probes_, [](const auto& probe) { return probe.second.done(); }))
      return Status::in_progress;
    for (const auto& [target, read] : std::exchange(probes_, {})) {
      if (read.error() && read.error()->fault() == Fault::access_denied) target->dropped = true;
    }
  } else if (error.fault() != Fault::cancelled || notification_) {
    return status_of(error);
  }
  if (!avoid_dropped()) return status_of(error);
  start();
  return Status::in_progress;
}

void Prepared::probe() {
  for (const auto& target : plan_.targets()) {
    if (target->dropped || !registry_.has_overlap(*target)) continue;
    const auto byte = std::make_shared<char>();
    const Span room = endpoint_.borrow({.data = byte.get(), .nbytes = 1, .keeper = byte});
    probes_.emplace_back(target, endpoint_.read(target->remote.slice(0, 1), room));
  }
}

}  // namespace crossdock::nixl
