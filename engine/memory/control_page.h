#pragma once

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

/// Hands out the indexes below limits::kTickets, reusing the latest so that few pages are touched.
class Slots {
 public:
  /// Throws once all are taken, saying that too many tickets are `what`.
  std::uint32_t take(std::string_view what);
  void give_back(std::uint32_t slot) { free_.push_back(slot); }

 private:
  std::vector<std::uint32_t> free_;
  std::uint32_t used_ = 0;
};

/// What an endpoint shows to peers on its host: that it lives, which of its tickets are valid, and which of theirs
/// it is copying through. Only it can write there.
class ControlPage {
 public:
  ControlPage();

  const os::Fd& file() const { return file_; }
  /// The endpoint is alive while a thread is inside this call. The kernel notices however that thread ends.
  void live_through(const std::function<void()>& life);
  void await_life() const;

  /// These three are called under the export table's lock.
  TicketId issue();
  void withdraw(TicketId ticket);
  /// Frees the slot of a withdrawn ticket.
  void retire(TicketId ticket);

 private:
  friend class InflightCount;

  os::Fd file_;
  os::Mapping mapping_;
  PageContents& contents_;
  std::uint64_t serial_;
  Slots ticket_slots_;
  std::mutex claims_mutex_;
  Slots claim_slots_;
};

/// The control page of a peer on this host.
class PeerPage {
 public:
  PeerPage(const os::Fd& file, pid_t pid);

  /// As this process numbers it; 0 if it can't see the peer.
  pid_t pid() const { return pid_; }
  bool alive() const;
  bool valid(TicketId ticket) const;
  /// Whether the peer still keeps that slot for the ticket.
  bool holds(std::uint32_t slot, TicketId ticket) const;
  /// Whether a copy of the peer's through the ticket may be in flight. Called under the export table's lock.
  bool may_be_copying(std::uint32_t slot, TicketId ticket);

 private:
  os::Mapping mapping_;
  const PageContents& contents_;
  pid_t pid_;
  Instant found_dead_ = kNever;
};

/// A holder's count of its copies in flight through one ticket, where the owner can see it.
class InflightCount {
 public:
  InflightCount(std::shared_ptr<ControlPage> own, TicketId ticket);
  ~InflightCount();
  InflightCount(const InflightCount&) = delete;
  InflightCount& operator=(const InflightCount&) = delete;

  std::uint32_t slot() const;
  TicketId ticket() const { return ticket_; }
  /// Set before the first `enter`. An owner on another host has no page, and calls `recall` by message.
  void set_owner(std::shared_ptr<const PeerPage> owner) { owner_ = std::move(owner); }
  pid_t owner_pid() const { return owner_ ? owner_->pid() : 0; }

  /// Until `leave`, the owner's revoke waits. Throws if the ticket is revoked or the owner is gone.
  void enter();
  /// As `enter`, but returns false instead of throwing.
  bool try_enter();
  void leave();
  bool owner_lives() const { return owner_ ? owner_->alive() : !cut_off_; }
  void check_owner() const;

  /// These make later calls of `enter` fail. `cut_off` is for when the owner's recall could no longer arrive.
  void recall() { revoked_ = true; }
  void cut_off() { cut_off_ = true; }
  bool idle() const;

 private:
  std::shared_ptr<ControlPage> own_;
  std::shared_ptr<const PeerPage> owner_;
  TicketId ticket_;
  std::uint32_t index_ = 0;
  std::atomic<std::uint64_t>* counter_ = nullptr;
  std::atomic<bool> revoked_ = false;
  std::atomic<bool> cut_off_ = false;
  os::ForkGuard fork_guard_;
};

/// After a process is found dead, its other threads and its kernels may take this long to stop.
inline constexpr Duration kGraceAfterDeath = 2s;

Error revoked_ticket();
Error owner_gone();

}  // namespace crossdock
