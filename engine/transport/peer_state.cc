#include "engine/transport/peer_state.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxWarnings = 256;

/// Set while this thread is calling deferred functions.
thread_local std::vector<std::function<void()>>* deferred_in_progress = nullptr;

}  // namespace

// A deferred function may take a peer's lock and defer more. Those join the same list, because a long chain of
// dependent transfers would overflow the stack if they were called recursively.
void PeerMutex::unlock_and_run() noexcept {
  std::vector<std::function<void()>> functions = std::exchange(deferred_, {});
  mutex_.unlock();
  if (deferred_in_progress) {
    std::ranges::move(functions, std::back_inserter(*deferred_in_progress));
    return;
  }
  deferred_in_progress = &functions;
  for (std::size_t next = 0; next < functions.size();) {
    try {
      std::exchange(functions[next++], nullptr)();
    } catch (const std::exception& error) {
      log(LogLevel::error, fmt::format("a background task failed: {}", error.what()));
    }
  }
  deferred_in_progress = nullptr;
}

PeerState::PeerState(const BackendContext& context, Incarnation incarnation, std::string name, std::string addresses)
    : context_(context),
      incarnation_(incarnation),
      name_(std::move(name)),
      addresses_(std::move(addresses)),
      address_(os::first_address_of(addresses_)),
      label_(printable(name_)) {}

const std::shared_ptr<os::TcpPaths>& PeerState::tcp_paths() {
  const std::scoped_lock lock(paths_mutex_);
  if (!tcp_paths_) {
    tcp_paths_ =
        std::make_shared<os::TcpPaths>(context_.settings.listen_addresses, os::Address::parse_list(addresses_, false));
  }
  return tcp_paths_;
}

void PeerState::defer(std::function<void()> function, Instant when) {
  auto run = [peer = shared_from_this(), deferred = std::move(function)]() mutable {
    const std::scoped_lock lock(peer->mutex_);
    std::exchange(deferred, nullptr)();
  };
  if (when == Instant{}) return context_.loop.post(std::move(run));
  std::make_shared<os::FunctionTask>(context_.loop, [when, later = std::move(run)]() mutable {
    if (Clock::now() < when) return os::Next::at(when);
    later();
    return os::Next::finished();
  })->wake();
}

void PeerState::warn(const std::string& warning) {
  if (warnings_.size() < kMaxWarnings && warnings_.insert(warning).second) log(LogLevel::warning, warning);
}

}  // namespace crossdock
