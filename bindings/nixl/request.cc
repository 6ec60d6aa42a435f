#include "bindings/nixl/request.h"

#include "bindings/nixl/status.h"

namespace crossdock::nixl {

TransferRequest::TransferRequest(Endpoint& endpoint, const Registry& registry, DescriptorGroups descriptors, Peer peer)
    : endpoint_(endpoint),
      registry_(registry),
      descriptors_(std::move(descriptors)),
      peer_(std::move(peer)),
      spans_(descriptors_.spans()) {}

Status TransferRequest::post(Operation operation, std::optional<std::string> notification) {
  if (status() == Status::in_progress) return Status::repost_active;
  operation_ = operation;
  notification_ = std::move(notification);
  newest_ = registry_.newest();
  if (spans_.first.nbytes() == 0 && !notification_) return outcome_ = Status::success;
  outcome_ = Status::backend;  // The status, should the next two calls throw.
  replace_dropped_ranges();
  start();
  outcome_ = Status::in_progress;
  return status();
}

Status TransferRequest::status() {
  if (outcome_ != Status::in_progress || !transfer_->done()) return outcome_;
  if (!transfer_->error()) return outcome_ = Status::success;
  outcome_ = Status::backend;  // The status, should `recover` throw.
  return outcome_ = recover(Error(*transfer_->error()));
}

void TransferRequest::cancel() {
  if (transfer_) transfer_->cancel();
  for (const auto& [target, read] : probes_) read.cancel();
}

bool TransferRequest::replace_dropped_ranges() {
  if (!descriptors_.replace_dropped_ranges(registry_, newest_)) return false;
  spans_ = descriptors_.spans();
  return true;
}

void TransferRequest::start() {
  const auto& [local, remote] = spans_;
  if (local.nbytes() == 0) {
    transfer_ = endpoint_.notify(peer_, *notification_);
  } else if (operation_ == Operation::write) {
    transfer_ = endpoint_.write(local, remote, {.notify = notification_});
  } else {
    transfer_ = endpoint_.read(remote, local, {.notify = notification_});
  }
}

// Posts a failed transfer again through other ranges, if that is safe. A refused transfer has sent no notification. A
// transfer that was cancelled by closing its region may have sent one, so it is repeated only if it has none.
Status TransferRequest::recover(const Error& error) {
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
  if (!replace_dropped_ranges()) return status_of(error);
  start();
  return Status::in_progress;
}

void TransferRequest::probe() {
  for (const auto& target : descriptors_.targets()) {
    if (target->dropped || !registry_.has_overlap(*target)) continue;
    const auto byte = std::make_shared<char>();
    const Span buffer = endpoint_.borrow({.data = byte.get(), .nbytes = 1, .keeper = byte});
    probes_.emplace_back(target, endpoint_.read(target->remote.slice(0, 1), buffer));
  }
}

}  // namespace crossdock::nixl
