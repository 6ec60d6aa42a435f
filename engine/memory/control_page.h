#pragma once

// The control page: shared memory through which an owner and a holder on one host agree on revocation, with no message.
// The owner shows which of its tickets are valid, and the holder shows how many copies it has in flight through each.

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "crossdock/error.h"
#include "engine/memory/ticket_id.h"
#include "engine/os/clock.h"
#include "engine/os/mapping.h"

namespace crossdock {

struct PageContents;

/// Allocates the indexes below limits::kTickets. The latest index to be freed is reused first, so that few pages are
/// touched.
class SlotAllocator {
 public:
  /// Throws if all are taken. The message says that too many tickets are `what`.
  std::uint32_t allocate(std::string_view what);
  void release(std::uint32_t slot) { free_.push_back(slot); }

 private:
  std::vector<std::uint32_t> free_;
  std::uint32_t used_ = 0;
};

/// This endpoint's own control page. It shows that the endpoint is alive, which of its tickets are valid, and which of
/// its peers' tickets it is copying through. Peers can only read the page.
class ControlPage {
 public:
  ControlPage();

  const os::Fd& file() const { return file_; }
  /// Calls the function, and shows the endpoint as alive meanwhile. If the calling thread dies, however it dies, the
  /// kernel marks the page.
  void show_alive_during(const std::function<void()>& function);
  /// Returns once a thread is inside `show_alive_during`.
  void wait_until_alive() const;
  /// Shows that the endpoint is closing, which is then why its tickets become invalid.
  void show_closing();

  /// Makes a valid ticket. This and the next two are called under the export table's lock.
  TicketId issue();
  /// Makes the ticket invalid. Its slot stays taken until the ticket has been fenced.
  void invalidate(TicketId ticket);
  /// Frees the slot of a ticket that has been invalidated and fenced.
  void release_slot(TicketId ticket);

 private:
  friend class InflightCount;

  os::Fd file_;
  os::Mapping mapping_;
  PageContents& contents_;
  std::uint64_t serial_;
  SlotAllocator ticket_slots_;
  std::mutex inflight_mutex_;
  SlotAllocator inflight_slots_;
};

/// A read-only view of the control page of a peer on this host.
class PeerPage {
 public:
  PeerPage(const os::Fd& file, pid_t pid);

  /// The peer's process id in this process's namespace, or 0 if the peer isn't visible from there.
  pid_t pid() const { return pid_; }
  bool alive() const;
  bool closing() const;
  bool valid(TicketId ticket) const;
  /// Whether the peer still uses that slot to count its copies through the ticket.
  bool counts_in_slot(std::uint32_t slot, TicketId ticket) const;
  /// Whether the peer may have a copy in flight through the ticket. Called under the export table's lock.
  bool may_be_copying(std::uint32_t slot, TicketId ticket);

 private:
  os::Mapping mapping_;
  const PageContents& contents_;
  pid_t pid_;
  Instant found_dead_ = kNever;
};

/// A holder's count of its copies in flight through one ticket. The count is in the holder's control page, where a
/// local owner can read it. Thread-safe, except for `set_owner`.
class InflightCount {
 public:
  InflightCount(std::shared_ptr<ControlPage> own_page, TicketId ticket);
  ~InflightCount();
  InflightCount(const InflightCount&) = delete;
  InflightCount& operator=(const InflightCount&) = delete;

  std::uint32_t slot() const;
  TicketId ticket() const { return ticket_; }
  /// Must be called before the first `enter`. An owner on another host has no page here, so it revokes by a message,
  /// which leads to `mark_revoked`.
  void set_owner(std::shared_ptr<const PeerPage> owner) { owner_ = std::move(owner); }
  pid_t owner_pid() const { return owner_ ? owner_->pid() : 0; }

  /// Counts one more copy, for which the owner's revoke waits until `leave`. Throws if the ticket is revoked or the
  /// owner is gone.
  void enter();
  /// As `enter`, but returns false instead of throwing.
  bool try_enter();
  void leave();
  bool owner_lives() const { return owner_ ? owner_->alive() : !disconnected_; }
  /// Throws if the owner is gone.
  void check_owner() const;

  /// Makes later calls of `enter` fail, because a remote owner has revoked the ticket.
  void mark_revoked(bool owner_is_closing) {
    owner_is_closing_ = owner_is_closing;
    revoked_ = true;
  }
  /// Makes later calls of `enter` fail, because a remote owner's revoke could no longer reach this holder.
  void mark_disconnected() { disconnected_ = true; }
  bool idle() const;

 private:
  std::shared_ptr<ControlPage> own_page_;
  std::shared_ptr<const PeerPage> owner_;
  TicketId ticket_;
  std::uint32_t index_ = 0;
  std::atomic<std::uint64_t>* counter_ = nullptr;
  std::atomic<bool> revoked_ = false;
  std::atomic<bool> owner_is_closing_ = false;
  std::atomic<bool> disconnected_ = false;
  os::ForkGuard fork_guard_;
};

/// After a process is found dead, its other threads and its GPU kernels may take this long to stop.
inline constexpr Duration kGraceAfterDeath = 2s;

Error owner_gone();
/// The error for a ticket that is no longer valid. Closing an endpoint revokes its tickets before its peers see it go,
/// and they must get the same error on either side of that moment.
Error invalid_ticket(bool owner_is_closing);

}  // namespace crossdock
