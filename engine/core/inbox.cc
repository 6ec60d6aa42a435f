#include "engine/core/inbox.h"

#include <algorithm>

#include "crossdock/limits.h"
#include "engine/core/peer.h"

namespace crossdock {
namespace {

// Starts the notifications of the layers above, which must not go to an application that takes all of its own.
constexpr std::string_view kReserved{"\0crossdock.", 11};

}  // namespace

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
  unread_.push_back({Peer(from), std::string(payload)});
  ++from->unread_notes;
  from->unread_note_bytes += payload.size();
  arrived_.notify_all();
}

std::vector<Notification> Inbox::take(std::unique_lock<std::mutex>& lock, Duration patience, std::string_view prefix) {
  const bool reserved = prefix.starts_with(kReserved);
  const auto wanted = [&](const Notification& note) {
    return note.payload.starts_with(prefix) && note.payload.starts_with(kReserved) == reserved;
  };
  if (patience > 0s) {
    arrived_.wait_until(lock, deadline_after(patience),
                        [&] { return closed_ || std::ranges::any_of(unread_, wanted); });
  }
  const auto first = std::stable_partition(unread_.begin(), unread_.end(), std::not_fn(wanted));
  std::vector<Notification> taken(std::make_move_iterator(first), std::make_move_iterator(unread_.end()));
  unread_.erase(first, unread_.end());
  for (const Notification& note : taken) {
    --note.peer.state()->unread_notes;
    note.peer.state()->unread_note_bytes -= note.payload.size();
  }
  return taken;
}

void Inbox::close() {
  closed_ = true;
  unread_.clear();
  arrived_.notify_all();
}

}  // namespace crossdock
