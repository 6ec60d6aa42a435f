#include "engine/memory/control_page.h"

#include <linux/futex.h>
#include <pthread.h>

#include <array>
#include <cstddef>
#include <thread>

#include "crossdock/limits.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace crossdock {

/// Sparse: only the pages in use take memory. Its layout is part of the protocol's version.
struct PageContents {
  alignas(4096) pthread_mutex_t life;
  /// By slot: the id of the valid ticket there, or 0. Each copy reads one and `life`, so the first share its page.
  alignas(64) std::array<std::atomic<std::uint64_t>, limits::kTickets> tickets;
  /// By slot: a ticket's tag, above a count of copies in flight.
  std::array<std::atomic<std::uint64_t>, limits::kTickets> claims;
};

static_assert(offsetof(PageContents, tickets) == 64 && offsetof(PageContents, claims) == 64 + (8 << 20));

namespace {

constexpr std::uint64_t kCountMask = (1 << 20) - 1;
static_assert(limits::kTickets == kCountMask + 1, "a ticket's tag is its id without the slot");

std::uint32_t slot_of(TicketId ticket) { return static_cast<std::uint64_t>(ticket) & kCountMask; }
std::uint64_t tag_of(TicketId ticket) { return static_cast<std::uint64_t>(ticket) & ~kCountMask; }

// Reads the mutex's futex word, which takes no right to write. The kernel clears the thread id in it on death.
bool is_held(const pthread_mutex_t& mutex) {
  return (__atomic_load_n(&mutex.__data.__lock, __ATOMIC_SEQ_CST) & FUTEX_TID_MASK) != 0;
}

// An owner and its holder see a count at two addresses, so ThreadSanitizer must be told that it is one.
#ifdef __SANITIZE_THREAD__
std::array<char, 4096> stand_ins;
void note_release(TicketId ticket) { __tsan_release(&stand_ins[slot_of(ticket) % stand_ins.size()]); }
void note_acquire(TicketId ticket) { __tsan_acquire(&stand_ins[slot_of(ticket) % stand_ins.size()]); }
#else
void note_release(TicketId /*ticket*/) {}
void note_acquire(TicketId /*ticket*/) {}
#endif

}  // namespace

Error revoked_ticket() { return {Fault::access_denied, "the ticket has been revoked; ask its owner for a new one"}; }

Error owner_gone() { return {Fault::peer_lost, "its process has ended, or it has closed its endpoint"}; }

std::uint32_t Slots::take(std::string_view what) {
  if (!free_.empty()) {
    const std::uint32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }
  if (used_ == limits::kTickets) {
    throw Error(Fault::limit_exceeded, fmt::format("{} tickets are {}", group_digits(limits::kTickets), what));
  }
  return used_++;
}

ControlPage::ControlPage()
    : file_(os::make_shared_file("crossdock-control", sizeof(PageContents))),
      mapping_(file_, sizeof(PageContents), true),
      contents_(*reinterpret_cast<PageContents*>(mapping_.data())),
      serial_(os::random<std::uint64_t>() >> 22) {
  os::forbid_new_writers(file_);
  mapping_.hide_from_children();
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int failure = pthread_mutex_init(&contents_.life, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (failure != 0) throw os::SystemError("create a robust mutex", failure);
}

void ControlPage::live_through(const std::function<void()>& life) {
  pthread_mutex_lock(&contents_.life);
  life();
  pthread_mutex_unlock(&contents_.life);
}

void ControlPage::await_life() const {
  while (!is_held(contents_.life)) std::this_thread::yield();
}

TicketId ControlPage::issue() {
  const std::uint32_t slot = ticket_slots_.take("exported already; revoke those that are done with");
  const std::uint64_t id = (++serial_ * limits::kTickets) | slot;
  contents_.tickets[slot] = id;
  return TicketId{id};
}

void ControlPage::withdraw(TicketId ticket) { contents_.tickets[slot_of(ticket)] = 0; }

void ControlPage::retire(TicketId ticket) { ticket_slots_.give_back(slot_of(ticket)); }

PeerPage::PeerPage(const os::Fd& file, pid_t pid)
    : mapping_(file, sizeof(PageContents), false),
      contents_(*reinterpret_cast<const PageContents*>(mapping_.data())),
      pid_(pid) {
  mapping_.hide_from_children();
}

bool PeerPage::alive() const { return is_held(contents_.life); }

bool PeerPage::valid(TicketId ticket) const { return TicketId{contents_.tickets[slot_of(ticket)].load()} == ticket; }

bool PeerPage::holds(std::uint32_t slot, TicketId ticket) const {
  const std::uint64_t claim = contents_.claims[slot];
  note_acquire(ticket);
  return (claim & ~kCountMask) == tag_of(ticket);
}

bool PeerPage::may_be_copying(std::uint32_t slot, TicketId ticket) {
  const std::uint64_t claim = contents_.claims[slot];
  note_acquire(ticket);
  if ((claim & ~kCountMask) != tag_of(ticket) || (claim & kCountMask) == 0) return false;
  if (alive()) return true;
  const Instant now = Clock::now();
  found_dead_ = std::min(found_dead_, now);
  return now - found_dead_ < kGraceAfterDeath && !os::process_has_exited(pid_);
}

InflightCount::InflightCount(std::shared_ptr<ControlPage> own, TicketId ticket)
    : own_(std::move(own)), ticket_(ticket) {
  const std::scoped_lock lock(own_->claims_mutex_);
  index_ = own_->claim_slots_.take("open already; close those that are done with");
  counter_ = &own_->contents_.claims[slot()];
  *counter_ = tag_of(ticket);
}

InflightCount::~InflightCount() {
  if (fork_guard_.inherited()) return;
  *counter_ = 0;
  const std::scoped_lock lock(own_->claims_mutex_);
  own_->claim_slots_.give_back(index_);
}

// Threads that copy through different tickets would contend if their counts shared a cache line. So consecutive indexes
// are spread over 256 pairs of lines before any pair gets a second count.
std::uint32_t InflightCount::slot() const {
  constexpr std::uint32_t kLinePairs = 256;
  constexpr std::uint32_t kCountsPerPair = 16;
  const std::uint32_t in_block = index_ % (kLinePairs * kCountsPerPair);
  return index_ - in_block + in_block % kLinePairs * kCountsPerPair + in_block / kLinePairs;
}

bool InflightCount::try_enter() {
  // Raise the count before reading the ticket: the owner clears the ticket first, so one of us sees the other.
  counter_->fetch_add(1);
  if (owner_lives() && (owner_ ? owner_->valid(ticket_) : !revoked_)) return true;
  leave();
  return false;
}

void InflightCount::enter() {
  if (!try_enter()) throw owner_lives() ? revoked_ticket() : owner_gone();
}

void InflightCount::leave() {
  note_release(ticket_);
  counter_->fetch_sub(1, std::memory_order_release);
}

void InflightCount::check_owner() const {
  if (!owner_lives()) throw owner_gone();
}

bool InflightCount::idle() const { return (*counter_ & kCountMask) == 0; }

}  // namespace crossdock
