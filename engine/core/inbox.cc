#include "engine/core/inbox.h"

#include <algorithm>

#include "crossdock/limits.h"
#include "engine/core/peer.h"

namespace crossdock {
namespace {

// Starts the notifications of the layers above, which must not go to an application that takes all of its own.
constexpr std::string_view kReserved{"\0crossdock.", 11};

}  // namespace

Inbox::Shelf& Inbox::shelf_for(std::string_view start) { return start.starts_with(kReserved) ? reserved_ : ordinary_; }

void Inbox::deliver(const std::shared_ptr<PeerState>& from, std::string_view payload) {
  if (closed_) throw Error(Fault::peer_lost, "it is closing its endpoint");
  if (payload.size() > limits::kNotificationBytes) throw Malformed("a notification is too long");
  if (from->unread_notes >= limits::kQueuedNotifications ||
      from->unread_note_bytes + payload.size() > limits::kQueuedNotificationBytes) {
    throw Error(
        Fault::limit_exceeded,
        cat("it has ", grouped(from->unread_notes), " unread notifications from us, of ",
            grouped(from->unread_note_bytes), " bytes, and the limits are ", grouped(limits::kQueuedNotifications),
            " and ", grouped(limits::kQueuedNotificationBytes), "; it must call notifications()"));
  }
  shelf_for(payload).emplace(payload, Arrival{Peer(from), ++arrivals_});
  ++from->unread_notes;
  from->unread_note_bytes += payload.size();
  arrived_.notify_all();
}

std::vector<Notification> Inbox::take(std::unique_lock<std::mutex>& lock, Duration patience, std::string_view prefix) {
  Shelf& shelf = shelf_for(prefix);
  const auto wanted = [&](Shelf::iterator at) { return at != shelf.end() && at->first.starts_with(prefix); };
  if (patience > 0s) {
    arrived_.wait_until(lock, deadline_after(patience), [&] { return closed_ || wanted(shelf.lower_bound(prefix)); });
  }
  std::vector<std::pair<std::uint64_t, Shelf::iterator>> found;
  for (auto at = shelf.lower_bound(prefix); wanted(at); ++at) found.emplace_back(at->second.number, at);
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first; });

  std::vector<Notification> taken;
  taken.reserve(found.size());
  for (const auto& [number, at] : found) {
    const Shelf::node_type note = shelf.extract(at);
    PeerState& from = *note.mapped().from.state();
    --from.unread_notes;
    from.unread_note_bytes -= note.key().size();
    taken.push_back({std::move(note.mapped().from), std::move(note.key())});
  }
  return taken;
}

void Inbox::close() {
  closed_ = true;
  ordinary_.clear();
  reserved_.clear();
  arrived_.notify_all();
}

}  // namespace crossdock
