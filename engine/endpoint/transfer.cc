#include "crossdock/transfer.h"

#include <sched.h>

#include "engine/endpoint/engine.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

template <class Field>
std::string distinct(const TransferState& operation, Field field) {
  std::vector<std::string_view> names;
  for (const auto& way : operation.ways) {
    if (std::ranges::count(names, way.*field) == 0) names.push_back(way.*field);
  }
  return fmt::format("{}", fmt::join(names, "+"));
}

// Takes the link's steps on the waiting thread for a moment: a short transfer then needs no thread switch.
void help(TransferState& operation, Instant deadline) {
  Posted helper;
  {
    const auto lock = operation.core->lock();
    helper = std::exchange(operation.helper, {});
  }
  if (!helper.task) return;
  const Instant until = std::min(deadline, Clock::now() + helper.spin);
  const auto done = [&] { return operation.ended(); };
  while (!done() && Clock::now() < until) {
    if (!helper.task->help(done, until)) sched_yield();
  }
}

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

bool end_early(TransferState& operation, const Error& error) {
  if (operation.ended()) return false;
  const auto lock = operation.core->lock();
  const bool ends_it = !operation.ending();
  operation.core->transfers.fail(operation, error);
  return ends_it;
}

}  // namespace

std::string TransferState::transport() const { return distinct(*this, &decltype(ways)::value_type::first); }

std::string TransferState::path() const { return distinct(*this, &decltype(ways)::value_type::second); }

std::string TransferState::title() const {
  static constexpr std::array kVerbs = {"write to ",        "read from ",       "fetch_add on ",
                                        "compare_swap on ", "notification to ", "revoke"};
  return fmt::format("{}{}{}{}", kVerbs[static_cast<std::size_t>(kind)], peer ? peer->label() : "",
                     ways.empty() ? "" : " over ", transport());
}

// The count means nothing once the transfer has succeeded, so the usual handle is dropped without a write.
Transfer::Transfer(const Transfer& other) : operation_(other.operation_), is_handle_(other.is_handle_) {
  if (is_handle_ && !operation_->succeeded()) ++operation_->handles;
}

// Inlined into a moved-from handle's destructor, it makes GCC 12 warn of a null pointer that is never reached.
[[gnu::noinline]] void Transfer::drop_handle() noexcept {
  if (operation_->succeeded()) return;
  if (--operation_->handles == 0 && operation_->has_report) operation_->report->detached = true;
}

bool Transfer::done() const {
  if (!operation_->ended()) {
    operation_->core->require_own_process();
    return false;
  }
  if (is_handle_ && operation_->report) operation_->report->seen = true;
  return true;
}

const Error* Transfer::error() const { return done() && operation_->error ? &*operation_->error : nullptr; }

std::optional<std::uint64_t> Transfer::value() const { return done() && !error() ? operation_->value : std::nullopt; }

std::uint64_t Transfer::nbytes() const { return operation_->nbytes; }

std::string Transfer::transport() const {
  const auto lock = operation_->core->lock();
  return operation_->transport();
}

std::string Transfer::path() const {
  const auto lock = operation_->core->lock();
  return operation_->path();
}

bool Transfer::wait_for(Duration timeout) const {
  if (done()) return true;
  if (timeout <= 0s) return false;
  const Instant deadline = deadline_after(timeout);
  help(*operation_, deadline);
  for (Instant now = Clock::now(); !done() && now < deadline; now = Clock::now()) {
    std::uint32_t running = TransferState::kRunning;
    operation_->state.compare_exchange_strong(running, TransferState::kAwaited);
    os::futex_wait(&operation_->state, TransferState::kAwaited, deadline - now);
  }
  return done();
}

std::optional<std::uint64_t> Transfer::wait(std::optional<Duration> timeout) const {
  const Duration limit = timeout.value_or(Duration::max());
  if (!wait_for(limit)) expire(limit);
  if (const Error* failure = error()) throw Error(*failure);
  return value();
}

bool Transfer::request_cancel() const { return end_early(*operation_, {Fault::cancelled, "it was cancelled"}); }

bool Transfer::cancel() const {
  const bool ends_it = request_cancel();
  wait_for(Duration::max());
  return ends_it;
}

bool Transfer::expire(Duration waited) const {
  const bool ends_it = end_early(
      *operation_, {Fault::timeout, fmt::format("it had not ended after {}, and was cancelled", in_seconds(waited))});
  wait_for(Duration::max());
  return ends_it;
}

void Transfer::watch(const std::shared_ptr<Watcher>& watcher) const {
  const auto lock = operation_->core->lock();
  if (operation_->ended()) return watcher->ended();
  auto& watchers = operation_->watchers;
  if (watchers.size() == watchers.capacity()) std::erase_if(watchers, [](const auto& weak) { return weak.expired(); });
  watchers.push_back(watcher);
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
