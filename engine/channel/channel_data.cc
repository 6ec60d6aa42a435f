// The methods of ChannelState that the channel's thread calls.

#include <algorithm>

#include "engine/channel/channel_state.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

// A GPU's copy holds up its ticket's revoke until it has been polled. If the channel's thread leaves it for this long,
// one of the engine's threads polls it.
constexpr Duration kUnpolledGpuTime = 10ms;
constexpr Duration kGpuSleep = 50us;

bool fits(std::uint64_t offset, std::uint64_t nbytes, std::uint64_t size) {
  return offset <= size && nbytes <= size - offset;
}

}  // namespace

template <class Function>
void ChannelState::use_nic(Target& target, const Function& function) {
  try {
    if (!target.nic_stopped) function(*target.nic);
  } catch (const std::exception& error) {
    target.nic_stopped = true;
    target.end->stop(as_error(error));
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
Channel::PostResult ChannelState::post(const Channel::Write& write) noexcept {
  using enum Channel::PostResult;
  if (endpoint_.inherited()) return failed;
  const BiasedMutex::FastLock lock(mutex_);
  Target* target = targets_.find(write.target);
  if (!target) return invalid;
  if (target->error) return failed;
  if (write.add > limits::kChannelAdd || (write.add != 0 && write.counter >= target->counters)) return invalid;
  const Source* source = nullptr;
  if (!write.blocks.empty()) {
    source = sources_.find(write.source);
    if (!source || source->removing || write.blocks.size() > options_.max_blocks) return invalid;
    for (const Channel::Block& block : write.blocks) {
      if (!fits(block.source_offset, block.nbytes, source->memory.nbytes()) ||
          !fits(block.target_offset, block.nbytes, target->nbytes)) {
        return invalid;
      }
    }
  }
  if (target->unpolled == options_.depth) return queue_full;

  if (!target->nic) {
    post_without_nic(*target, source, write);
  } else if (const Channel::PostResult result = target->nic->post(write); result != ok) {
    return result;
  } else if (!std::exchange(target->busy, true)) {
    busy_.push_back(target);
  }
  ++target->unpolled;
  return ok;
}

[[gnu::noinline]] void ChannelState::post_without_nic(Target& target, const Source* source,
                                                      const Channel::Write& write) {
  SpanWrite spans(write, source ? &source->memory : nullptr, target.spans);
  if (!target.mapped) return transfers_.start(spans);
  gpu_.add(std::move(spans), target.mapped);
  gpu_was_polled_.store(true, std::memory_order_relaxed);
  gpu_.progress();
  if (std::exchange(gpu_is_watched_, true)) return;
  std::make_shared<os::FunctionTask>(endpoint_.context().connect_pool, [self = shared_from_this()] {
    return self->progress_gpu_if_unpolled();
  })->wake();
}

os::Next ChannelState::progress_gpu_if_unpolled() {
  if (!gpu_was_polled_.exchange(false, std::memory_order_relaxed)) {
    const std::scoped_lock lock(mutex_);
    gpu_.progress();
    wakeup_->signal();
    gpu_is_watched_ = !gpu_.empty();
    if (!gpu_is_watched_) return os::Next::finished();
  }
  return os::Next::at(Clock::now() + kUnpolledGpuTime);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
void ChannelState::submit() noexcept {
  if (endpoint_.inherited()) return;
  const BiasedMutex::FastLock lock(mutex_);
  for (Target* target : busy_) use_nic(*target, [](NicSender& nic) { nic.send(); });
}

void ChannelState::progress() {
  for (Holder& holder : holders_) {
    try {
      if (holder.receiver && !holder.failed) holder.receiver->progress();
    } catch (const std::exception& error) {
      holder.failed = true;
      holder.end->stop(as_error(error));
    }
  }
  for (std::size_t index = 0; index < busy_.size();) {
    Target& target = *busy_[index];
    use_nic(target, [this](NicSender& nic) { nic.progress(completions_); });
    target.busy = !target.nic_stopped && !target.nic->idle();
    if (target.busy) {
      ++index;
    } else {
      busy_[index] = busy_.back();
      busy_.pop_back();
    }
  }
  if (!gpu_.empty()) {
    gpu_was_polled_.store(true, std::memory_order_relaxed);
    gpu_.progress();
  }
  if (!transfers_.empty()) transfers_.progress();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
std::size_t ChannelState::poll(std::span<Channel::Completion> out) noexcept {
  if (endpoint_.inherited()) return 0;
  const BiasedMutex::FastLock lock(mutex_);
  progress();
  const std::size_t count = std::min(out.size(), completions_.size());
  for (Channel::Completion& completion : out.first(count)) {
    completion = completions_.pop();
    if (Target* target = targets_.find(completion.target)) --target->unpolled;
  }
  return count;
}

// A write that the user has cancelled says nothing of its target.
void ChannelState::on_write_ended(const Channel::Write& write, const Error* error) {
  completions_.push() = {write.user_data, write.target, error ? std::optional(error->fault()) : std::nullopt};
  if (error && error->fault() != Fault::cancelled) fail_target(write.target, *error);
}

void ChannelState::fail_target(Channel::TargetId id, const Error& error) {
  Target* target = targets_.find(id);
  if (!target || target->error) return;
  target->set_error(error);
  target->end->stop(error);
}

int ChannelState::arm() {
  endpoint_.require_own_process();
  const BiasedMutex::FastLock lock(mutex_);
  const int descriptor = wakeup_->arm(longest_sleep());
  for (Target* target : targets_.all()) {
    if (!target->nic) continue;
    target->nic->count_traffic();
    use_nic(*target, [this](NicSender& nic) { nic.connection().arm(*wakeup_); });
  }
  for (const Holder& holder : holders_) {
    if (holder.receiver && !holder.failed) holder.receiver->connection().arm(*wakeup_);
  }
  return descriptor;
}

// A GPU has no descriptor to signal, and nor has a peer that raises a counter through shared memory.
Duration ChannelState::longest_sleep() {
  if (!gpu_.empty()) return kGpuSleep;
  const Duration for_timeouts = busy_.empty() ? Duration::max() : endpoint_.settings().timeout / 4;
  if (std::ranges::all_of(holders_, &Holder::receiver)) return for_timeouts;
  std::uint64_t sum = 0;
  for (const Span& words : counters_) {
    auto* first = os::pointer<std::uint64_t>(words.layout().patterns().front().base);
    for (std::uint64_t& word : std::span(first, words.nbytes() / sizeof(std::uint64_t))) {
      sum += std::atomic_ref(word).load(std::memory_order_relaxed);
    }
  }
  const Instant now = Clock::now();
  if (std::exchange(counters_sum_, sum) != sum) counters_changed_ = now;
  return std::min(for_timeouts, poll_interval(now - counters_changed_));
}

}  // namespace crossdock
