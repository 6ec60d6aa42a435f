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

/// The contents of a control page. The file is sparse, so only the pages in use take memory. A change to this layout
/// raises the wire version.
struct PageContents {
  alignas(4096) pthread_mutex_t liveness;  ///< A robust mutex, which is locked for as long as the endpoint is alive.
  std::atomic<std::uint8_t> closing;
  /// For each slot, the id of the valid ticket there, or 0. Every copy reads both its slot and `liveness`, so the first
  /// slots share a page with the mutex.
  alignas(64) std::array<std::atomic<std::uint64_t>, limits::kTickets> tickets;
  /// For each slot, a ticket's serial number in the high bits, and a count of copies in flight in the low bits.
  std::array<std::atomic<std::uint64_t>, limits::kTickets> inflight_counts;
};

static_assert(offsetof(PageContents, tickets) == 64 && offsetof(PageContents, inflight_counts) == 64 + (8 << 20));

namespace {

constexpr std::uint64_t kCountMask = (1 << 20) - 1;
static_assert(limits::kTickets == kCountMask + 1, "a ticket's id is its serial number above its slot");

std::uint32_t slot_of(TicketId ticket) { return static_cast<std::uint64_t>(ticket) & kCountMask; }
std::uint64_t serial_bits_of(TicketId ticket) { return static_cast<std::uint64_t>(ticket) & ~kCountMask; }

// Reads the mutex's futex word, which works on a read-only mapping. The kernel clears the thread id in that word when
// the thread dies.
bool is_held(const pthread_mutex_t& mutex) {
  return (__atomic_load_n(&mutex.__data.__lock, __ATOMIC_SEQ_CST) & FUTEX_TID_MASK) != 0;
}

// An owner and its holder map a count at two addresses, so ThreadSanitizer must be told that both are the same count.
#ifdef __SANITIZE_THREAD__
std::array<char, 4096> tsan_addresses;
void tsan_release(TicketId ticket) { __tsan_release(&tsan_addresses[slot_of(ticket) % tsan_addresses.size()]); }
void tsan_acquire(TicketId ticket) { __tsan_acquire(&tsan_addresses[slot_of(ticket) % tsan_addresses.size()]); }
#else
void tsan_release(TicketId /*ticket*/) {}
void tsan_acquire(TicketId /*ticket*/) {}
#endif

}  // namespace

Error owner_gone() { return {Fault::peer_lost, "its process has ended, or it has closed its endpoint"}; }

Error invalid_ticket(bool owner_is_closing) {
  if (owner_is_closing) return owner_gone();
  return {Fault::access_denied, "the ticket has been revoked; ask its owner for a new one"};
}

std::uint32_t SlotAllocator::allocate(std::string_view what) {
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
  mapping_.exclude_from_fork();
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int failure = pthread_mutex_init(&contents_.liveness, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (failure != 0) throw os::SystemError("create a robust mutex", failure);
}

void ControlPage::show_alive_during(const std::function<void()>& function) {
  pthread_mutex_lock(&contents_.liveness);
  function();
  pthread_mutex_unlock(&contents_.liveness);
}

void ControlPage::wait_until_alive() const {
  while (!is_held(contents_.liveness)) std::this_thread::yield();
}

void ControlPage::show_closing() { contents_.closing = 1; }

TicketId ControlPage::issue() {
  const std::uint32_t slot = ticket_slots_.allocate("exported already; revoke those that are done with");
  const std::uint64_t id = (++serial_ * limits::kTickets) | slot;
  contents_.tickets[slot] = id;
  return TicketId{id};
}

void ControlPage::invalidate(TicketId ticket) { contents_.tickets[slot_of(ticket)] = 0; }

void ControlPage::release_slot(TicketId ticket) { ticket_slots_.release(slot_of(ticket)); }

PeerPage::PeerPage(const os::Fd& file, pid_t pid)
    : mapping_(file, sizeof(PageContents), false),
      contents_(*reinterpret_cast<const PageContents*>(mapping_.data())),
      pid_(pid) {
  mapping_.exclude_from_fork();
}

bool PeerPage::alive() const { return is_held(contents_.liveness); }

bool PeerPage::closing() const { return contents_.closing != 0; }

bool PeerPage::valid(TicketId ticket) const { return TicketId{contents_.tickets[slot_of(ticket)].load()} == ticket; }

bool PeerPage::counts_in_slot(std::uint32_t slot, TicketId ticket) const {
  const std::uint64_t word = contents_.inflight_counts[slot];
  tsan_acquire(ticket);
  return (word & ~kCountMask) == serial_bits_of(ticket);
}

bool PeerPage::may_be_copying(std::uint32_t slot, TicketId ticket) {
  const std::uint64_t word = contents_.inflight_counts[slot];
  tsan_acquire(ticket);
  if ((word & ~kCountMask) != serial_bits_of(ticket) || (word & kCountMask) == 0) return false;
  if (alive()) return true;
  const Instant now = Clock::now();
  found_dead_ = std::min(found_dead_, now);
  return now - found_dead_ < kGraceAfterDeath && !os::process_has_exited(pid_);
}

InflightCount::InflightCount(std::shared_ptr<ControlPage> own_page, TicketId ticket)
    : own_page_(std::move(own_page)), ticket_(ticket) {
  const std::scoped_lock lock(own_page_->inflight_mutex_);
  index_ = own_page_->inflight_slots_.allocate("open already; close those that are done with");
  counter_ = &own_page_->contents_.inflight_counts[slot()];
  *counter_ = serial_bits_of(ticket);
}

InflightCount::~InflightCount() {
  if (fork_guard_.inherited()) return;
  *counter_ = 0;
  const std::scoped_lock lock(own_page_->inflight_mutex_);
  own_page_->inflight_slots_.release(index_);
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
  // Raise the count before reading the ticket. The owner clears the ticket before it reads the count, so at least one
  // side sees the other.
  counter_->fetch_add(1);
  if (owner_lives() && (owner_ ? owner_->valid(ticket_) : !revoked_)) return true;
  leave();
  return false;
}

void InflightCount::enter() {
  if (try_enter()) return;
  check_owner();
  throw invalid_ticket(owner_ ? owner_->closing() : owner_is_closing_.load());
}

void InflightCount::leave() {
  tsan_release(ticket_);
  counter_->fetch_sub(1, std::memory_order_release);
}

void InflightCount::check_owner() const {
  // This check vouches for a copy that came before it. Unlike x86-64, Arm could otherwise check first, and then read
  // bytes that an owner has reused after closing. ThreadSanitizer has no use for fences, and warns of them.
#ifndef __SANITIZE_THREAD__
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  if (!owner_lives()) throw owner_gone();
}

bool InflightCount::idle() const { return (*counter_ & kCountMask) == 0; }

}  // namespace crossdock
