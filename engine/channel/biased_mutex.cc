#include "engine/channel/biased_mutex.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "engine/os/clock.h"
#include "engine/os/mutex.h"

namespace crossdock {
namespace {

bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

BiasedMutex::BiasedMutex()
    : has_membarrier_(membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) &&
                      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {}

void BiasedMutex::lock() {
  os::assert_no_lock_held();
  slow_mutex_.lock();
  wanted_.store(true);
  // The call fails only if memory is short, or a filter has forbidden it since. No store stays hidden for as long as
  // this sleep.
  if (has_membarrier_ && !membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) std::this_thread::sleep_for(10ms);
  while (fast_locked_.load()) std::this_thread::yield();
}

void BiasedMutex::unlock() {
  wanted_.store(false, std::memory_order_release);
  slow_mutex_.unlock();
}

[[gnu::noinline]] void BiasedMutex::wait_for_other_thread() {
  fast_locked_.store(false);
  const std::scoped_lock lock(slow_mutex_);
  fast_locked_.store(true);
}

}  // namespace crossdock
