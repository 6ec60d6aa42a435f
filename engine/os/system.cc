#include "engine/os/system.h"

#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>

#include "engine/os/fd.h"
#include "engine/os/text_file.h"

namespace crossdock::os {

void fill_random(void* data, std::size_t size) {
  for (auto* at = static_cast<char*>(data); size > 0;) {
    const ssize_t got = getrandom(at, size, 0);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw SystemError("get random bytes");
    at += got;
    size -= static_cast<std::size_t>(got);
  }
}

void futex_wait(const void* word, std::uint32_t expected, Duration timeout) {
  const auto nanoseconds = std::clamp<Duration>(timeout, 0s, 1h).count();
  const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, word, FUTEX_WAIT, expected, &time);
}

void futex_wake(const void* word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX); }

unsigned usable_cores() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return static_cast<unsigned>(CPU_COUNT(&set));
  return static_cast<unsigned>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return gethostname(name.data(), HOST_NAME_MAX) == 0 ? name.data() : "host";
}

const std::string& boot_id() {
  static const auto* const id = [] {
    auto* text = new std::string;
    open_text("/proc/sys/kernel/random/boot_id") >> *text;
    return text;
  }();
  return *id;
}

bool process_has_exited(pid_t pid) {
  if (pid <= 0) return false;
  constexpr long kPidfdOpen = 434;  // The headers of Linux 4.18 lack this number, which is the same on x86-64 and Arm.
  const auto handle = static_cast<int>(syscall(kPidfdOpen, pid, 0));
  if (handle < 0) return kill(pid, 0) != 0 && errno == ESRCH;
  const Fd owned(handle, "watch a process");
  pollfd exited{handle, POLLIN, 0};
  return poll(&exited, 1, 0) > 0;
}

}  // namespace crossdock::os
