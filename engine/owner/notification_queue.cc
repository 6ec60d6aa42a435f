#include "engine/owner/notification_queue.h"

#include <algorithm>

#include "crossdock/limits.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

std::size_t queue_index(std::string_view start) { return is_reserved(start) ? 1 : 0; }

}  // namespace

void NotificationQueue::deliver(Peer from, Quota& quota, std::string_view payload) {
  if (payload.size() > limits::kNotificationBytes) throw Malformed("a notification is too long");
  std::string copy(payload);
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error(Fault::peer_lost, "it is closing its endpoint");
  Quota::Unread& unread = quota.unread_[queue_index(payload)];
  if (unread.count >= limits::kQueuedNotifications ||
      unread.bytes + payload.size() > limits::kQueuedNotificationBytes) {
    throw Error(
        Fault::limit_exceeded,
        fmt::format("it has {} unread notifications from us, of {} bytes, and the limits are {} and {}; it "
                    "must call notifications()",
                    group_digits(unread.count), group_digits(unread.bytes), group_digits(limits::kQueuedNotifications),
                    group_digits(limits::kQueuedNotificationBytes)));
  }
  Queue& queue = queues_[queue_index(payload)];
  queue.arrivals.emplace(std::move(copy), Arrival{std::move(from), &unread, ++arrivals_});
  ++unread.count;
  unread.bytes += payload.size();
  for (auto& [length, by_prefix] : queue.readers) {
    if (length > payload.size()) break;
    // A reader takes all that match, so waking one is enough.
    const auto found = by_prefix.find(payload.substr(0, length));
    if (found != by_prefix.end()) found->second.arrived.notify_one();
  }
}

void NotificationQueue::await(std::unique_lock<std::mutex>& lock, Queue& queue, Duration timeout,
                              std::string_view prefix) const {
  const auto may_stop = [&] { return closed_ || queue.matches(queue.arrivals.lower_bound(prefix), prefix); };
  if (may_stop()) return;
  auto& by_prefix = queue.readers[prefix.size()];
  const auto entry = by_prefix.try_emplace(std::string(prefix)).first;
  ++entry->second.count;
  entry->second.arrived.wait_until(lock, deadline_after(timeout), may_stop);
  if (--entry->second.count == 0) by_prefix.erase(entry);
  if (by_prefix.empty()) queue.readers.erase(prefix.size());
}

std::vector<Notification> NotificationQueue::take(Duration timeout, std::string_view prefix) {
  std::unique_lock lock(mutex_);
  Queue& queue = queues_[queue_index(prefix)];
  if (timeout > 0s) await(lock, queue, timeout, prefix);
  std::vector<std::pair<std::uint64_t, Arrivals::iterator>> found;
  for (auto at = queue.arrivals.lower_bound(prefix); queue.matches(at, prefix); ++at) {
    found.emplace_back(at->second.number, at);
  }
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first; });
  std::vector<Notification> taken;
  taken.reserve(found.size());
  for (const auto& [number, at] : found) {
    const Arrivals::node_type node = queue.arrivals.extract(at);
    Arrival& arrival = node.mapped();
    --arrival.unread->count;
    arrival.unread->bytes -= node.key().size();
    taken.push_back({std::move(arrival.from), std::move(node.key())});
  }
  return taken;
}

void NotificationQueue::close() {
  std::array<Arrivals, 2> dropped;  // These may hold the last reference to a peer, so they outlive the lock.
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (std::size_t index = 0; index < queues_.size(); ++index) {
    dropped[index].swap(queues_[index].arrivals);
    for (auto& [length, by_prefix] : queues_[index].readers) {
      for (auto& [prefix, readers] : by_prefix) readers.arrived.notify_all();
    }
  }
}

std::size_t NotificationQueue::count() const {
  const std::scoped_lock lock(mutex_);
  return queues_[0].arrivals.size() + queues_[1].arrivals.size();
}

}  // namespace crossdock
