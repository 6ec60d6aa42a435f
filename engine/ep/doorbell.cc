#include "engine/ep/doorbell.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace crossdock::ep {

Doorbell::Doorbell() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd") {}

// Each side sets its own flag before it reads the other's, so at least one of them sees the other.
void Doorbell::ring() noexcept {
  rung_ = true;
  if (asleep_.exchange(false)) eventfd_write(event_.get(), 1);
}

void Doorbell::sleep(Duration longest, const Descriptors& others) {
  asleep_ = true;
  if (!rung_) {
    std::array<pollfd, 3> all{{{event_.get(), POLLIN, 0}, {others[0], POLLIN, 0}, {others[1], POLLIN, 0}}};
    longest = std::max(longest, Duration::zero());
    const timespec timeout{longest / 1s, (longest % 1s).count()};
    ppoll(all.data(), all.size(), &timeout, nullptr);
    if (eventfd_t rings = 0; all[0].revents != 0) eventfd_read(event_.get(), &rings);
  }
  asleep_ = false;
  rung_.exchange(false);
}

}  // namespace crossdock::ep
