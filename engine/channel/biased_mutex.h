#pragma once

// Lets other threads change a channel that one thread owns, at no cost to that thread while they don't.

#include <atomic>
#include <mutex>

namespace crossdock {

/// A lock that is biased towards the channel's thread, which takes it for each call by one plain store. Any other
/// thread calls `lock`, which waits only for the call under way. So a revoke or a close never depends on whether the
/// channel's thread polls.
///
/// This lock comes before every lock of the lock order. Whoever holds it must not wait for another thread.
class BiasedMutex {
 public:
  /// For the channel's thread. It waits only while another thread holds the lock.
  class FastLock {
   public:
    explicit FastLock(BiasedMutex& mutex) : mutex_(mutex) {
      // Set the mark before reading the flag. `lock` sets the flag first, so at least one side sees the other.
      if (mutex.has_membarrier_) [[likely]] {
        mutex.fast_locked_.store(true, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
      } else {
        mutex.fast_locked_.store(true);
      }
      if (mutex.wanted_.load()) [[unlikely]]
        mutex.wait_for_other_thread();
    }
    ~FastLock() { mutex_.fast_locked_.store(false, std::memory_order_release); }
    FastLock(const FastLock&) = delete;
    FastLock& operator=(const FastLock&) = delete;

   private:
    BiasedMutex& mutex_;
  };

  BiasedMutex();

  void lock();
  void unlock();

 private:
  void wait_for_other_thread();

  /// Whether `lock` can have the kernel run a memory barrier on every thread of the process. The channel's thread then
  /// needs no barrier of its own.
  const bool has_membarrier_;
  std::atomic<bool> fast_locked_ = false;
  std::atomic<bool> wanted_ = false;
  std::mutex slow_mutex_;
};

}  // namespace crossdock
