#include "engine/channel/gate.h"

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

ChannelGate::ChannelGate()
    : visitors_fence_(membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) &&
                      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {}

void ChannelGate::lock() {
  os::assert_no_lock_held();
  mutex_.lock();
  wanted_.store(true);
  // The call fails only if memory is short, or a filter has forbidden it since. No store stays hidden for as long as
  // this sleep.
  if (visitors_fence_ && !membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) std::this_thread::sleep_for(10ms);
  while (inside_.load()) std::this_thread::yield();
}

void ChannelGate::unlock() {
  wanted_.store(false, std::memory_order_release);
  mutex_.unlock();
}

[[gnu::noinline]] void ChannelGate::give_way() {
  inside_.store(false);
  const std::scoped_lock lock(mutex_);
  inside_.store(true);
}

}  // namespace crossdock
