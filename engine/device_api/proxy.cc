#include "engine/device_api/proxy.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <array>

#include "engine/os/executor.h"
#include "engine/os/interruptible_wait.h"
#include "engine/os/text.h"

namespace crossdock::device_api {
namespace {

// A kernel can't wake a thread, so the proxy polls. It spins for this long after any work, and then sleeps in between.
constexpr Duration kSpin = 2ms;
constexpr Duration kLongestIdleTime = 1s;
constexpr Duration kPeerCheckInterval = 2ms;
constexpr std::size_t kCompletionsPerPoll = 64;

}  // namespace

Proxy::Proxy(const KernelMemory& memory, Channel& channel, KernelFence& fence, std::size_t queue_depth)
    : memory_(memory),
      ring_(memory.queue()),
      channel_(channel),
      fence_(fence),
      queue_depth_(queue_depth),
      peers_(protocol::kMaxPeers),
      thread_(os::start_thread("crossdock-puts", [this] { run(); })) {}

void Proxy::add_peer(std::unique_ptr<ProxyPeer> peer) {
  peers_[peer_count_] = std::move(peer);
  ++peer_count_;
}

void Proxy::stop() {
  stopping_ = true;
  if (thread_.joinable()) thread_.join();
  halted_ = true;
  for (std::uint32_t index = 0; index < peer_count_; ++index) {
    if (!peers_[index]->loans.empty()) close_peer(index);
  }
}

std::optional<Error> Proxy::error_of(const ProxyPeer& peer) const {
  const std::optional<Error> why = channel_.error(peer.target);
  if (!why) return {};
  return Error(why->fault(), fmt::format("{} can't be reached any more: {}", peer.label, why->what()));
}

void Proxy::drain() {
  const std::uint64_t asked = ++drains_asked_;
  poll_interruptibly(Duration::max(), [&] { return halted_ || drains_done_ >= asked; });
}

std::optional<Error> Proxy::error() const {
  const std::scoped_lock lock(error_mutex_);
  return error_ ? std::optional(Error(error_->fault(), error_->what())) : std::nullopt;
}

void Proxy::run() {
  Instant last_work = Clock::now();
  for (Instant next_check = last_work; !stopping_;) {
    try {
      const Instant now = Clock::now();
      if (now >= next_check) {
        next_check = now + kPeerCheckInterval;
        look_for_gone_peers();
      }
      if (step() || expects_commands_.exchange(false, std::memory_order_relaxed)) {
        last_work = now;
      } else if (now - last_work < kSpin) {
        sched_yield();
      } else {
        sleep(poll_interval(std::min(now - last_work, kLongestIdleTime)));
      }
    } catch (const std::exception& error) {
      // The thread goes on, because peers' revokes still depend on it.
      fail({Fault::failed, fmt::format("the proxy has failed: {}", error.what())});
      std::this_thread::sleep_for(kPeerCheckInterval);
    }
  }
}

bool Proxy::step() {
  const bool took_commands = take_commands();
  const bool took_completions = take_completions();
  // A kernel whose call has failed may change its source. This is read after the completions, so that no signal
  // announces such bytes.
  if (device::load_acquire(&memory_.host_words().stopping) != 0) halted_ = true;
  if (!halted_) post_and_publish();
  return took_commands || took_completions;
}

// A proxy that has halted still empties the ring, so that no kernel waits for room.
bool Proxy::take_commands() {
  const std::uint64_t asked = drains_asked_;
  const std::uint64_t before = taken_;
  for (device::Command command; taken_ - before < ring_.capacity && (halted_ || unfinished_ < queue_depth_); ++taken_) {
    if (!device::pop(ring_, command)) break;
    if (halted_ || (command.nbytes == 0 && command.add == 0)) continue;
    if (is_valid(command)) {
      peers_[command.peer]->puts.add(taken_, command, Clock::now());
      ++unfinished_;
    } else {
      fail({Fault::failed, "the queue of commands is damaged; has a kernel stored out of bounds?"});
    }
  }
  // All that was in the ring when the drain was asked for has been taken, unless the queues are full.
  if (drain_ == drains_done_ && unfinished_ < queue_depth_) std::tie(drain_, drain_end_) = std::pair(asked, taken_);
  return taken_ != before;
}

// The channel checks the offsets and the signal's index.
bool Proxy::is_valid(const device::Command& command) const {
  return command.peer < peer_count_ && command.add <= protocol::kMaxAdd;
}

bool Proxy::take_completions() {
  std::array<Channel::Completion, kCompletionsPerPoll> completions;
  const std::size_t count = channel_.poll(completions);
  for (const Channel::Completion& completion : std::span(completions).first(count)) {
    if (halted_) break;
    ProxyPeer& peer = *peers_[PutQueue::peer_of(completion)];
    if (completion.fault) {
      fail_for(peer);
    } else {
      unfinished_ -= peer.puts.complete(completion);
    }
  }
  return count > 0;
}

void Proxy::post_and_publish() {
  std::uint64_t completed = taken_;
  for (std::uint32_t index = 0; unfinished_ > 0 && index < peer_count_; ++index) {
    ProxyPeer& peer = *peers_[index];
    const std::optional<std::uint64_t> oldest = peer.puts.oldest();
    if (!oldest) continue;
    if (!peer.puts.post(channel_, Clock::now())) return fail_for(peer);
    completed = std::min(completed, *oldest);
  }
  channel_.submit();
  u64* published = &memory_.host_words().completed;
  if (device::load_relaxed(published) != completed) device::store_relaxed(published, completed);
  if (completed >= drain_end_) drains_done_ = drain_;
}

// `Channel::error` takes a lock that interrupts every thread of the process. Posting a write that is never valid costs
// nothing, and its result also tells a target that has failed.
void Proxy::look_for_gone_peers() {
  for (std::uint32_t index = 0; index < peer_count_; ++index) {
    const ProxyPeer& peer = *peers_[index];
    if (!peer.gone && channel_.post({.target = peer.target, .add = ~0U}) == Channel::PostResult::failed) {
      close_peer(index);
    }
  }
}

void Proxy::close_peer(std::uint32_t index) {
  ProxyPeer& peer = *peers_[index];
  peer.gone = true;
  fence_.close_peer(index, std::exchange(peer.loans, {}));
}

void Proxy::fail_for(const ProxyPeer& peer) {
  fail(error_of(peer).value_or(
      Error(Fault::cancelled, fmt::format("a put to {} was refused; has the buffer's region closed?", peer.label))));
}

void Proxy::fail(const Error& error) {
  if (halted_) return;
  {
    const std::scoped_lock lock(error_mutex_);
    error_ = error;
  }
  halted_ = true;
  fence_.fail_channel();
}

void Proxy::sleep(Duration longest) {
  pollfd descriptor{.fd = channel_.arm(), .events = POLLIN};
  if (step()) return;
  const timespec timeout{.tv_nsec = longest.count()};
  ppoll(&descriptor, 1, &timeout, nullptr);
}

}  // namespace crossdock::device_api
