#pragma once

// Lets other threads change a channel that one thread owns, at no cost to that thread while they don't.

#include <atomic>
#include <mutex>
#include <thread>

#include "engine/os/mutex.h"

namespace crossdock {

/// The channel's thread marks itself as inside for each call. Any other thread locks the gate, which waits only for the
/// call under way. So a revoke or a close never depends on whether the channel's thread polls.
///
/// The gate comes before every lock of the lock order. Whoever has locked it must not wait for another thread.
class ChannelGate {
 public:
  /// For the channel's thread. It waits only while another thread has the gate locked.
  class Inside {
   public:
    explicit Inside(ChannelGate& gate) : gate_(gate) {
      // Set the mark before reading the flag. `lock` sets the flag first, so at least one side sees the other.
      gate.inside_.store(true);
      if (gate.wanted_.load()) [[unlikely]]
        gate.give_way();
    }
    ~Inside() { gate_.inside_.store(false, std::memory_order_release); }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;

   private:
    ChannelGate& gate_;
  };

  void lock() {
    os::assert_no_lock_held();
    mutex_.lock();
    wanted_.store(true);
    while (inside_.load()) std::this_thread::yield();
  }

  void unlock() {
    wanted_.store(false, std::memory_order_release);
    mutex_.unlock();
  }

 private:
  [[gnu::noinline]] void give_way() {
    inside_.store(false);
    const std::scoped_lock lock(mutex_);
    inside_.store(true);
  }

  std::atomic<bool> inside_ = false;
  std::atomic<bool> wanted_ = false;
  std::mutex mutex_;
};

}  // namespace crossdock
