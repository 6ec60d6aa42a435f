#include "engine/device/atomic.h"

#include <atomic>

#include "engine/os/system.h"

namespace crossdock {

std::uint64_t apply_on_host(const Atomic& atomic, std::uint64_t address) {
  const std::atomic_ref word(*os::pointer<std::uint64_t>(address));
  std::uint64_t old = atomic.expected;
  if (atomic.kind == Atomic::Kind::add) {
    old = word.fetch_add(atomic.operand);
  } else {
    word.compare_exchange_strong(old, atomic.operand);
  }
  os::futex_wake(os::pointer(address));
  return old;
}

}  // namespace crossdock
