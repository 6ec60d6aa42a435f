#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "crossdock/api.h"
#include "crossdock/error.h"

namespace crossdock {

using Duration = std::chrono::nanoseconds;

class TransferState;

/// Is told when a transfer has ended.
class CROSSDOCK_API Watcher {
 public:
  virtual ~Watcher() = default;

  /// Runs on any thread, and on several at once if it watches several transfers. It must not block or call the engine.
  virtual void ended() noexcept = 0;
};

/// A handle. Dropping it doesn't cancel the transfer: closing the endpoint then waits for it, and throws its error.
/// Once a transfer has ended, however it ended, the engine never touches its local memory again.
class CROSSDOCK_API Transfer {
 public:
  /// For the engine. Its own references don't count as handles; the first handle is counted already.
  explicit Transfer(std::shared_ptr<TransferState> state, bool is_handle = false)
      : state_(std::move(state)), is_handle_(is_handle) {}
  Transfer(const Transfer& other);
  Transfer(Transfer&& other) noexcept
      : state_(std::move(other.state_)), is_handle_(std::exchange(other.is_handle_, false)) {}
  Transfer& operator=(Transfer other) noexcept {
    std::swap(state_, other.state_);
    std::swap(is_handle_, other.is_handle_);
    return *this;
  }
  ~Transfer() {
    if (is_handle_) drop_handle();
  }

  bool done() const;
  /// Null while it runs, and after success.
  const Error* error() const;
  /// The old word, once an atomic has succeeded.
  std::optional<std::uint64_t> value() const;
  std::uint64_t nbytes() const;
  /// "shm", "tcp", ..., joined by "+" if there were several. Empty until it is routed.
  std::string transport() const;
  /// How the transport moved it: "mapped", "cross-memory", "ring", "stream", "kernel", "one-sided", "packed" or
  /// "control".
  std::string path() const;

  /// Returns whether it ended in time. Never cancels.
  bool wait_for(Duration timeout) const;
  /// Returns `value()`, or throws the transfer's error. Cancels first if the time runs out.
  std::optional<std::uint64_t> wait(std::optional<Duration> timeout = {}) const;
  /// Blocks until the transfer has ended, but never for a peer. Returns whether this call is what ended it.
  bool cancel() const;
  /// As `cancel`, but returns at once. The transfer's memory is safe to reuse only once it is `done`.
  bool request_cancel() const;
  /// The watcher is told once, at once if the transfer has ended, unless it has been destroyed by then.
  void watch(const std::shared_ptr<Watcher>& watcher) const;

  /// For the engine.
  const std::shared_ptr<TransferState>& state() const { return state_; }
  /// As `cancel`, but the error is a timeout that names `waited`.
  bool expire(Duration waited) const;

 private:
  void drop_handle() noexcept;

  std::shared_ptr<TransferState> state_;
  bool is_handle_;
};

/// Waits for all of the transfers to end, or with `first` for any. Returns whether they did. Never cancels.
CROSSDOCK_API bool wait_for(std::span<const Transfer> transfers, Duration timeout, bool first);

}  // namespace crossdock
