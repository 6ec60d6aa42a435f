#include "engine/owner/revoker.h"

#include <utility>

#include "engine/transport/transfer_state.h"

namespace crossdock {

/// The transfer that a revoke returns.
class Revoker::Revocation final : public TransferState {
 public:
  Revocation(Exports its_tickets, Duration its_timeout)
      : TransferState(0), tickets(std::move(its_tickets)), timeout(its_timeout) {}

  bool abort(const Error& why) override { return finish(&why); }

  /// Only the first call counts, and it returns true.
  bool finish(const Error* failure = nullptr) {
    if (finishing_.exchange(true)) return false;
    if (failure) error_.emplace(failure->fault(), fmt::format("revoke failed: {}", failure->what()));
    tell(end());
    return true;
  }

  /// Drops the tickets that are retired, and returns whether all are.
  bool all_retired() {
    std::erase_if(tickets, [](const auto& exported) { return exported->retired(); });
    return tickets.empty();
  }

  Exports tickets;  ///< Only the poller touches these, once the revocation is listed.
  const Duration timeout;
  const Instant began = Clock::now();

 private:
  std::atomic<bool> finishing_ = false;
};

Revoker::Revoker(ExportTable& exports, os::Executor& loop)
    : exports_(exports), poller_(std::make_shared<os::FunctionTask>(loop, [this] { return poll(); })) {}

Transfer Revoker::fence(Exports withdrawn, Duration timeout) {
  std::erase_if(withdrawn, [this](const auto& exported) { return exports_.try_to_retire(*exported).empty(); });
  const auto revocation = std::make_shared<Revocation>(std::move(withdrawn), timeout);
  if (revocation->tickets.empty()) {
    revocation->finish();
  } else if (std::unique_lock lock(mutex_); stopped_) {
    lock.unlock();
    time_out(*revocation);
  } else {
    waiting_.push_back(revocation);
    last_began_ = revocation->began;
    poller_->wake();
  }
  return Transfer(revocation);
}

void Revoker::time_out(Revocation& revocation) {
  for (const auto& exported : std::exchange(revocation.tickets, {})) {
    const std::string who = exports_.try_to_retire(*exported);
    if (who.empty()) continue;
    revocation.abort(
        {Fault::timeout, fmt::format("{} may still be in the middle of a copy after {}. The ticket stays "
                                     "revoked and its memory is kept: don't reuse it, and repeat the call later",
                                     who, in_seconds(revocation.timeout))});
    return;
  }
  revocation.finish();
}

os::Next Revoker::poll() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Revocation>> waiting = waiting_;
  lock.unlock();

  bool all_retired = true;
  for (const auto& exported : exports_.retiring()) all_retired &= exports_.try_to_retire(*exported).empty();
  for (const auto& revocation : waiting) {
    if (revocation->all_retired()) {
      revocation->finish();
    } else if (Clock::now() - revocation->began >= revocation->timeout) {
      time_out(*revocation);
    }
  }

  lock.lock();
  std::erase_if(waiting_, [](const auto& revocation) { return revocation->ended(); });
  return all_retired ? os::Next{} : os::Next::poll(last_began_, {});
}

void Revoker::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  const std::vector<std::shared_ptr<Revocation>> waiting = std::exchange(waiting_, {});
  lock.unlock();
  for (const auto& revocation : waiting) {
    revocation->all_retired() ? revocation->finish() : revocation->abort({Fault::cancelled, "the endpoint was closed"});
  }
}

}  // namespace crossdock
