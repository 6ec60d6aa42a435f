#pragma once

// The engine's lock order. A thread takes these locks only from the top down, and never two of one rank:
//
//   1. transfer_index   while closing a region or a remote looks for the transfers that use it
//   2. peer             one for each peer: its sessions, calls, opened tickets, routes, links and transfers
//   3. export_table     the tickets that this endpoint has issued, and their holders
//   4. leaf locks       each a plain std::mutex inside one class, which calls nothing that takes a lock above
//
// A channel's lock (engine/channel/biased_mutex.h) comes before all of these, and the rule below doesn't apply to it.
//
// No thread copies user memory, calls the GPU driver, registers memory or calls a Watcher while it holds a lock.
// An atomic on a word of host memory is no copy: it is applied under its peer's lock, in one step with its outcome, so
// that a peer which closes as soon as it sees a signal can't make the signal's transfer fail.
// Builds without NDEBUG check both rules for the first three ranks.

#include <cassert>
#include <mutex>

namespace crossdock::os {

enum class LockRank : unsigned { transfer_index = 1, peer = 2, export_table = 4 };

/// A bit for each rank that this thread holds. Only builds without NDEBUG keep it.
inline thread_local unsigned held_lock_ranks = 0;

inline void assert_no_lock_held() { assert(held_lock_ranks == 0); }

/// A mutex with a place in the lock order.
template <LockRank kRank>
class RankedMutex {
 public:
  void lock() {
    assert(held_lock_ranks < kBit);
    mutex_.lock();
#ifndef NDEBUG
    held_lock_ranks |= kBit;
#endif
  }

  void unlock() {
#ifndef NDEBUG
    held_lock_ranks &= ~kBit;
#endif
    mutex_.unlock();
  }

 private:
  static constexpr auto kBit = static_cast<unsigned>(kRank);

  std::mutex mutex_;
};

}  // namespace crossdock::os
