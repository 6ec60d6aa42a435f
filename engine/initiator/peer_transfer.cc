#include "engine/initiator/peer_transfer.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <utility>

#include "engine/os/text.h"

namespace crossdock {

std::string join_distinct(const TransferState::Paths& paths, std::string_view TransferState::Path::* field) {
  std::vector<std::string_view> names;
  for (const TransferState::Path& path : paths) {
    if (std::ranges::count(names, path.*field) == 0) names.push_back(path.*field);
  }
  return fmt::to_string(fmt::join(names, "+"));
}

bool PeerTransfer::abort(const Error& why) {
  const std::scoped_lock lock(peer->mutex());
  if (ending()) return false;
  driver.fail(*this, why);
  return true;
}

TransferState::Paths PeerTransfer::paths() const {
  if (ended()) return paths_;
  require_own_process();
  const std::scoped_lock lock(peer->mutex());
  return paths_;
}

std::string_view PeerTransfer::transport() const {
  if (!paths_.empty()) return paths_.front().transport;
  return sub_transfers.empty() ? "none" : sub_transfers.back()->link->transport();
}

void PeerTransfer::add_path(Path path) {
  if (std::ranges::count(paths_, path) == 0) paths_.push_back(path);
}

void PeerTransfer::set_error(const Error& error) {
  static constexpr std::array kVerbs = {"write to", "read from", "fetch_add on", "compare_swap on", "notification to"};
  error_.emplace(error.fault(),
                 fmt::format("{} {}{}{} failed: {}", kVerbs[static_cast<std::size_t>(kind)], peer->label(),
                             paths_.empty() ? "" : " over ", join_distinct(paths_, &Path::transport), error.what()));
}

void PeerTransfer::set_helper(std::shared_ptr<os::Task> task, Duration spin) {
  if (!task || spin == Duration{}) return;
  helper_ = std::move(task);
  helper_spin_ = spin;
  has_helper_.store(true, std::memory_order_relaxed);
}

// Each stage may name another helper, as when a ticket is confirmed and the bytes then go to a link.
void PeerTransfer::assist(Instant deadline) {
  const std::function<bool()> moved_on = [this] { return ended() || has_helper_.load(std::memory_order_relaxed); };
  while (!ended() && has_helper_.load(std::memory_order_relaxed)) {
    std::unique_lock lock(peer->mutex());
    has_helper_.store(false, std::memory_order_relaxed);
    const std::shared_ptr<os::Task> task = std::move(helper_);
    const Instant until = std::min(deadline, Clock::now() + helper_spin_);
    lock.unlock();
    while (task && !moved_on()) {
      if (Clock::now() >= until) return;
      if (!task->help(moved_on, until)) sched_yield();
    }
  }
}

TransferState::Watchers PeerTransfer::finish() {
  stage = Stage::ended;
  sub_transfers.clear();
  request.local.clear();
  request.remote.clear();
  request.regions.clear();
  request.remotes.clear();
  request.atomic.reset();
  request.notification.reset();
  request.prerequisites.clear();
  rounds.next = nullptr;
  helper_.reset();
  return end();
}

}  // namespace crossdock
