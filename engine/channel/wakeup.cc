#include "engine/channel/wakeup.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

namespace crossdock {

int ChannelWakeup::arm(Duration longest) {
  if (!epoll_) {
    os::Fd signals(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd");
    timer_ = os::Fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "make a timer");
    epoll_ = os::Fd(epoll_create1(EPOLL_CLOEXEC), "make an epoll descriptor");
    signals_ = std::move(signals);
    add(signals_.get());
    add(timer_.get());
  }
  eventfd_t signals = 0;
  eventfd_read(signals_.get(), &signals);
  // Setting the timer also clears an earlier expiry, and zero stops it.
  itimerspec expiry{};
  if (longest != Duration::max()) expiry.it_value = {longest / 1s, (longest % 1s).count()};
  if (timerfd_settime(timer_.get(), 0, &expiry, nullptr) != 0) throw os::SystemError("set a timer");
  armed_ = true;
  return epoll_.get();
}

void ChannelWakeup::add(int descriptor) const {
  epoll_event event{.events = EPOLLIN};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0 && errno != EEXIST) {
    throw os::SystemError("wait for a channel's completions");
  }
}

void ChannelWakeup::remove(int descriptor) const { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr); }

void ChannelWakeup::signal() noexcept {
  if (armed_.exchange(false)) eventfd_write(signals_.get(), 1);
}

void ChannelWakeup::ended() noexcept {
  ended_ = true;
  signal();
}

}  // namespace crossdock
