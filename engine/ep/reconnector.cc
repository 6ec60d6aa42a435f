#include "engine/ep/reconnector.h"

#include <algorithm>
#include <utility>

#include "crossdock/interrupt.h"
#include "engine/os/executor.h"
#include "engine/os/log.h"

namespace crossdock::ep {

void Reconnector::Attempts::schedule() {
  next = Clock::now() + pause;
  pause = std::min<Duration>(2 * pause, 1min);
}

Reconnector::~Reconnector() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  const std::optional<int> connecting = connecting_;
  lock.unlock();
  changed_.notify_one();
  try {
    const InterruptScope uninterrupted(nullptr);
    if (connecting) membership_.peer(*connecting).relay->close();
  } catch (const std::exception& error) {
    log(LogLevel::warning, error.what());
  }
  thread_.join();
}

void Reconnector::request(int rank) {
  const std::scoped_lock lock(mutex_);
  attempts_[rank].schedule();
  if (!thread_.joinable()) thread_ = os::start_thread("crossdock-redial", [this] { run(); });
  changed_.notify_one();
}

std::optional<Channel::TargetId> Reconnector::take(int rank) {
  const std::scoped_lock lock(mutex_);
  const auto found = attempts_.find(rank);
  return found == attempts_.end() ? std::nullopt : std::exchange(found->second.target, std::nullopt);
}

void Reconnector::run() {
  const InterruptScope scope([this] {
    if (stopping_) throw Error(Fault::cancelled, "the rank has left its group");
  });
  for (std::unique_lock lock(mutex_); !stopping_;) {
    auto& [rank, attempts] = *std::ranges::min_element(attempts_, {}, [](const auto& one) { return one.second.next; });
    if (const Instant now = Clock::now(); now < attempts.next) {
      changed_.wait_until(lock, std::min(attempts.next, now + 1h));
      continue;
    }
    attempts.next = kNever;
    if (liveness_.is_lost(rank)) continue;
    connecting_ = rank;
    lock.unlock();
    const std::optional<Channel::TargetId> target = try_to_connect(rank);
    lock.lock();
    connecting_.reset();
    attempts.target = target;
    if (!target) attempts.schedule();
  }
}

std::optional<Channel::TargetId> Reconnector::try_to_connect(int rank) const try {
  RelayChannels& channels = *membership_.channels;
  const Channel::TargetId target = channels.connect(*membership_.peer(rank).relay, *membership_.peer(rank).mailbox);
  if (channels.is_by_nic(target)) return target;
  channels.sender.remove_target(target);
  return {};
} catch (const std::exception&) {
  return {};  // The rank's messages go as ordinary transfers meanwhile, and those find out if it has gone.
}

}  // namespace crossdock::ep
