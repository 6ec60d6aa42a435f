#pragma once

// Lets other threads change a channel that one thread owns, at no cost to that thread while they don't.

#include <atomic>
#include <mutex>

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
      if (gate.visitors_fence_) [[likely]] {
        gate.inside_.store(true, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
      } else {
        gate.inside_.store(true);
      }
      if (gate.wanted_.load()) [[unlikely]]
        gate.give_way();
    }
    ~Inside() { gate_.inside_.store(false, std::memory_order_release); }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;

   private:
    ChannelGate& gate_;
  };

  ChannelGate();

  void lock();
  void unlock();

 private:
  void give_way();

  /// Whether `lock` can have the kernel run a memory barrier on every thread of the process. The channel's thread then
  /// needs no barrier of its own.
  const bool visitors_fence_;
  std::atomic<bool> inside_ = false;
  std::atomic<bool> wanted_ = false;
  std::mutex mutex_;
};

}  // namespace crossdock
