#pragma once

// Combines several descriptors into one, because a task can wait for only one descriptor.

#include <sys/epoll.h>

#include <cstdint>
#include <map>

#include "engine/os/fd.h"

namespace crossdock::os {

/// An epoll instance. `fd()` is readable while any watched descriptor is ready.
class Poller {
 public:
  Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC), "watch descriptors") {}

  int fd() const { return epoll_.get(); }

  void watch(int descriptor, std::uint32_t events) {
    const auto [known, is_new] = watched_.try_emplace(descriptor, events);
    if (!is_new && std::exchange(known->second, events) == events) return;
    epoll_event event{events, {}};
    if (epoll_ctl(fd(), is_new ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, descriptor, &event) != 0) {
      throw SystemError("watch a descriptor");
    }
  }

 private:
  Fd epoll_;
  std::map<int, std::uint32_t> watched_;
};

}  // namespace crossdock::os
