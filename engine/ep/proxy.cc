#include "engine/ep/proxy.h"

#include <sched.h>

#include <algorithm>

#include "engine/device/gpu.h"
#include "engine/ep/affinity.h"
#include "engine/os/executor.h"
#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

// A kernel can't wake a thread, so the proxy of a GPU group polls. It spins for this long after each command, because
// within a forward pass the next command comes sooner.
constexpr Duration kSpin = 2ms;
constexpr Duration kDrainTimeout = 1s;
constexpr Duration kDrainTimeoutOnAbort = 200ms;

}  // namespace

Proxy::Proxy(Endpoint& endpoint, const Membership& membership)
    : polls_for_commands_(membership.relay && membership.arena->place().on_gpu()),
      liveness_(endpoint, membership, doorbell_),
      messenger_(membership.relay ? std::make_unique<Messenger>(endpoint, membership, liveness_, doorbell_) : nullptr),
      thread_(os::start_thread(
          "crossdock-proxy", [this, rank = membership.layout->shape().rank, place = membership.arena->place()] {
            try {
              if (polls_for_commands_)
                run_near_pci_device(gpu().devices()[static_cast<std::size_t>(place.device)].pci_address);
              run();
              liveness_.announce_departure();
              drain();
            } catch (const std::exception& error) {
              log(LogLevel::error, fmt::format("the proxy of rank {} has stopped: {}", rank, error.what()));
            }
            ended_.set_value();
          })) {}

Proxy::~Proxy() {
  aborting_ = true;
  stopping_ = true;
  doorbell_->ring();
  thread_.join();
}

void Proxy::wake() {
  if (poll_commands()) {
    const std::scoped_lock lock(messenger_mutex_);
    if (!messenger_->start_messages()) return;
  }
  doorbell_->ring();
}

void Proxy::finish(const Poll& poll) {
  stopping_ = true;
  doorbell_->ring();
  for (const std::future<void> ended = ended_.get_future(); ended.wait_for(kPollInterval) != std::future_status::ready;)
    poll();
}

ProxyStats Proxy::stats() const {
  ProxyStats stats{.heartbeats = liveness_.heartbeats_sent()};
  if (messenger_) messenger_->add_stats(stats);
  return stats;
}

void Proxy::run() {
  for (Instant last_command = Clock::now();;) {
    const bool stopping = stopping_;
    const Instant now = Clock::now();
    if (poll_commands()) last_command = now;
    const bool found_work = poll(now);
    const bool check_is_due = now >= liveness_.next_check();
    if (check_is_due || stopping || !polls_for_commands_) liveness_.publish_failures();
    if (check_is_due) liveness_.check(now, has_stepped_.exchange(false));
    if (stopping && (aborting_ || is_idle())) return;
    if (found_work) continue;
    if (!polls_for_commands_) {
      sleep(liveness_.next_check() - now);
    } else if (now - last_command < kSpin) {
      sched_yield();
    } else {
      sleep(poll_interval(std::min<Duration>(now - last_command, 1s)));
    }
  }
}

void Proxy::drain() {
  for (const Instant began = Clock::now();;) {
    const Instant now = Clock::now();
    const bool found_work = poll(now);
    if (is_idle() || now - began >= (aborting_ ? kDrainTimeoutOnAbort : kDrainTimeout)) return;
    if (!found_work) sleep(kPollInterval);
  }
}

bool Proxy::poll_commands() {
  const std::scoped_lock lock(messenger_mutex_);
  if (!messenger_ || !messenger_->poll_commands()) return false;
  has_stepped_ = true;
  return true;
}

bool Proxy::poll(Instant now) {
  const bool heard = liveness_.poll();
  const std::scoped_lock lock(messenger_mutex_);
  return (messenger_ && messenger_->poll(now)) || heard;
}

bool Proxy::is_idle() {
  const std::scoped_lock lock(messenger_mutex_);
  return !liveness_.has_news_in_flight() && (!messenger_ || messenger_->is_idle());
}

void Proxy::sleep(Duration longest) {
  Doorbell::Descriptors channels{-1, -1};
  if (messenger_) {
    const std::scoped_lock lock(messenger_mutex_);
    channels = messenger_->arm();
    if (messenger_->poll(Clock::now())) return;
  }
  doorbell_->sleep(longest, channels);
}

}  // namespace crossdock::ep
