#pragma once

// Small wrappers of the operating system: addresses, random numbers, futexes and facts about the machine.

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "engine/os/clock.h"

/// Compiles a function for several processors, and picks one at run time.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define CROSSDOCK_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define CROSSDOCK_VECTORISED
#endif

namespace crossdock::os {

template <class T = char>
T* pointer(std::uint64_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): layouts hold addresses as numbers
}

inline std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

/// The bytes are random enough for secret keys.
void fill_random(void* data, std::size_t size);

template <class T>
T random() {
  T value{};
  fill_random(&value, sizeof value);
  return value;
}

/// Sleeps while the 32-bit word is `expected`, for `timeout` at most. May return early. Works across processes.
void futex_wait(const void* word, std::uint32_t expected, Duration timeout);
void futex_wake(const void* word);

unsigned usable_cores();
std::string host_name();
/// Returns an id that all the containers of one running kernel share.
const std::string& boot_id();
/// Returns true only if every thread of the process is known to have exited.
bool process_has_exited(pid_t pid);

}  // namespace crossdock::os
