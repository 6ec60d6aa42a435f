#include "engine/memory/signal.h"

#include <sched.h>

#include <atomic>
#include <thread>

#include "engine/device/gpu.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr Duration kSpin = 50us;
// The engine's CPU atomics wake a sleeping waiter. A plain write or a GPU's store doesn't, so the waiter also polls.
constexpr Duration kLongestSleep = 2ms;

std::uint64_t load(std::uint64_t address, Place place) {
  if (!place.on_gpu()) return std::atomic_ref(*os::pointer<std::uint64_t>(address)).load();
  std::unique_ptr<GpuWork> work;
  while (!(work = gpu().apply(place.device, {}, address))) sched_yield();
  while (!work->done()) sched_yield();
  return work->value();
}

}  // namespace

std::uint64_t wait_for_word(std::uint64_t address, Place place, std::uint64_t value, Instant deadline) {
  for (const Instant began = Clock::now();;) {
    const std::uint64_t word = load(address, place);
    const Instant now = Clock::now();
    if (word >= value || now >= deadline) return word;
    const Duration pause = std::min({(now - began) / 4, kLongestSleep, deadline - now});
    if (now - began < kSpin) {
      sched_yield();
    } else if (place.on_gpu()) {
      std::this_thread::sleep_for(pause);
    } else {
      os::futex_wait(os::pointer(address), static_cast<std::uint32_t>(word), pause);
    }
  }
}

}  // namespace crossdock
