// The methods of Transfer.

#include "crossdock/transfer.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "engine/initiator/peer_transfer.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

/// Wakes a thread when the first of several transfers ends.
class FirstEnd final : public Watcher {
 public:
  void ended() noexcept override {
    const std::scoped_lock lock(mutex_);
    seen_ = true;
    changed_.notify_all();
  }

  bool wait_until(Instant deadline) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [this] { return seen_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool seen_ = false;
};

bool end_early(TransferState& state, const Error& why) {
  if (state.ended()) return false;
  state.require_own_process();
  return state.abort(why);
}

}  // namespace

// The count of handles means nothing once the transfer has succeeded, so the usual handle is dropped without a write.
Transfer::Transfer(const Transfer& other) : state_(other.state_), is_handle_(other.is_handle_) {
  if (is_handle_ && !state_->succeeded()) state_->add_handle();
}

// Inlined into a moved-from handle's destructor, this makes GCC 12 warn of a null pointer that is never reached.
[[gnu::noinline]] void Transfer::drop_handle() noexcept {
  if (!state_->succeeded()) state_->drop_handle();
}

bool Transfer::done() const {
  if (!state_->ended()) {
    state_->require_own_process();
    return false;
  }
  if (is_handle_ && state_->error()) {
    if (const std::shared_ptr<FailureReport> report = state_->report()) report->seen = true;
  }
  return true;
}

const Error* Transfer::error() const { return done() && state_->error() ? &*state_->error() : nullptr; }

std::optional<std::uint64_t> Transfer::value() const {
  return done() && !state_->error() ? state_->value() : std::nullopt;
}

std::uint64_t Transfer::nbytes() const { return state_->nbytes(); }

std::string Transfer::transport() const { return join_distinct(state_->paths(), &TransferState::Path::transport); }

std::string Transfer::path() const { return join_distinct(state_->paths(), &TransferState::Path::name); }

bool Transfer::wait_for(Duration timeout) const {
  return done() || (timeout > 0s && state_->wait_until(deadline_after(timeout)) && done());
}

std::optional<std::uint64_t> Transfer::wait(std::optional<Duration> timeout) const {
  const Duration longest = timeout.value_or(Duration::max());
  if (!wait_for(longest)) expire(longest);
  if (state_->error()) throw Error(*state_->error());
  return state_->value();
}

bool Transfer::request_cancel() const { return end_early(*state_, {Fault::cancelled, "it was cancelled"}); }

bool Transfer::cancel() const {
  const bool ends_it = request_cancel();
  wait_for(Duration::max());
  return ends_it;
}

bool Transfer::expire(Duration waited) const {
  const bool ends_it = end_early(
      *state_, {Fault::timeout, fmt::format("it had not ended after {}, and was cancelled", in_seconds(waited))});
  wait_for(Duration::max());
  return ends_it;
}

void Transfer::watch(const std::shared_ptr<Watcher>& watcher) const {
  state_->require_own_process();
  state_->watch(watcher);
}

bool wait_for(std::span<const Transfer> transfers, Duration timeout, bool first) {
  const Instant deadline = deadline_after(timeout);
  if (!first || transfers.size() <= 1) {
    return std::ranges::all_of(transfers, [&](const Transfer& one) { return one.wait_for(deadline - Clock::now()); });
  }
  if (std::ranges::any_of(transfers, &Transfer::done)) return true;
  if (timeout <= 0s) return false;
  const auto watcher = std::make_shared<FirstEnd>();
  for (const Transfer& transfer : transfers) transfer.watch(watcher);
  return watcher->wait_until(deadline);
}

}  // namespace crossdock
