#include "engine/owner/notification_queue.h"

#include <algorithm>

#include "crossdock/limits.h"
#include "engine/control/peer_state.h"

namespace crossdock {
namespace {

std::size_t shelf_index(std::string_view start) { return is_reserved(start) ? 1 : 0; }

}  // namespace

void Inbox::deliver(const std::shared_ptr<PeerState>& from, std::string_view payload) {
  if (closed_) throw Error(Fault::peer_lost, "it is closing its endpoint");
  if (payload.size() > limits::kNotificationBytes) throw Malformed("a notification is too long");
  Unread& unread = from->unread[shelf_index(payload)];
  if (unread.count >= limits::kQueuedNotifications ||
      unread.bytes + payload.size() > limits::kQueuedNotificationBytes) {
    throw Error(Fault::limit_exceeded, fmt::format("it has {} unread notifications from us, of {} bytes, and the "
                                                   "limits are {} and {}; it must call notifications()",
                                                   group_digits(unread.count), group_digits(unread.bytes),
                                                   group_digits(limits::kQueuedNotifications),
                                                   group_digits(limits::kQueuedNotificationBytes)));
  }
  Shelf& shelf = shelves_[shelf_index(payload)];
  shelf.arrivals.emplace(payload, Arrival{Peer(from), ++arrivals_});
  ++unread.count;
  unread.bytes += payload.size();
  for (auto& [length, by_prefix] : shelf.readers) {
    if (length > payload.size()) break;
    // A reader takes all that match, so one is enough.
    const auto found = by_prefix.find(payload.substr(0, length));
    if (found != by_prefix.end()) found->second.arrived.notify_one();
  }
}

void Inbox::await(std::unique_lock<std::mutex>& lock, Shelf& shelf, Duration timeout, std::string_view prefix) const {
  const auto may_stop = [&] { return closed_ || shelf.matches(shelf.arrivals.lower_bound(prefix), prefix); };
  if (may_stop()) return;
  auto& by_prefix = shelf.readers[prefix.size()];
  const auto entry = by_prefix.try_emplace(std::string(prefix)).first;
  ++entry->second.count;
  entry->second.arrived.wait_until(lock, deadline_after(timeout), may_stop);
  if (--entry->second.count == 0) by_prefix.erase(entry);
  if (by_prefix.empty()) shelf.readers.erase(prefix.size());
}

std::vector<Notification> Inbox::take(std::unique_lock<std::mutex>& lock, Duration timeout, std::string_view prefix) {
  Shelf& shelf = shelves_[shelf_index(prefix)];
  if (timeout > 0s) await(lock, shelf, timeout, prefix);
  std::vector<std::pair<std::uint64_t, Arrivals::iterator>> found;
  for (auto at = shelf.arrivals.lower_bound(prefix); shelf.matches(at, prefix); ++at) {
    found.emplace_back(at->second.number, at);
  }
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first; });

  std::vector<Notification> taken;
  taken.reserve(found.size());
  for (const auto& [number, at] : found) {
    const Arrivals::node_type note = shelf.arrivals.extract(at);
    Unread& unread = note.mapped().from.state()->unread[shelf_index(prefix)];
    --unread.count;
    unread.bytes -= note.key().size();
    taken.push_back({std::move(note.mapped().from), std::move(note.key())});
  }
  return taken;
}

void Inbox::close() {
  closed_ = true;
  for (Shelf& shelf : shelves_) {
    shelf.arrivals.clear();
    for (auto& [length, by_prefix] : shelf.readers) {
      for (auto& [prefix, readers] : by_prefix) readers.arrived.notify_all();
    }
  }
}

}  // namespace crossdock
