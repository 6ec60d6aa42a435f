#pragma once

// Transfers: how to wait for one, cancel it, or be told when it ends.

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

/// Implement this to be told when a transfer has ended.
class CROSSDOCK_API Watcher {
 public:
  virtual ~Watcher() = default;

  /// Runs on any thread, and on several at once if it watches several transfers. It must not block or call the engine.
  virtual void ended() noexcept = 0;
};

/// The handle of a transfer. Once a transfer has ended, however it ended, the engine never touches its local memory
/// again.
///
/// Dropping the handle doesn't cancel the transfer. Closing the endpoint then waits for the transfer, and throws its
/// error.
class CROSSDOCK_API Transfer {
 public:
  /// For the engine. The engine's own references don't count as handles. The first handle has been counted already.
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
  /// Null while the transfer runs, and after it has succeeded.
  const Error* error() const;
  /// The old word, once an atomic has succeeded.
  std::optional<std::uint64_t> value() const;
  std::uint64_t nbytes() const;
  /// The transport's name, such as "shm". Several names are joined by "+". Empty until the transfer has a route.
  std::string transport() const;
  /// How the transport moved the bytes: "mapped", "cross-memory", "ring", "stream", "kernel", "one-sided", "packed" or
  /// "control".
  std::string path() const;

  /// Returns whether the transfer ended in time. Never cancels it.
  bool wait_for(Duration timeout) const;
  /// Returns `value()`, or throws the transfer's error. If the timeout runs out, the transfer is cancelled first.
  std::optional<std::uint64_t> wait(std::optional<Duration> timeout = {}) const;
  /// Cancels the transfer, and blocks until it has ended. That never depends on a peer. Returns whether this call is
  /// what ended the transfer.
  bool cancel() const;
  /// As `cancel`, but returns at once. The transfer's memory is safe to reuse only once it is `done`.
  bool request_cancel() const;
  /// Tells the watcher once when the transfer ends, or at once if it has ended. A watcher that has been destroyed by
  /// then is not told.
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

/// Waits for all of the transfers to end, or with `first` for any one of them. Returns whether that happened in time.
/// Never cancels.
CROSSDOCK_API bool wait_for(std::span<const Transfer> transfers, Duration timeout, bool first);

}  // namespace crossdock
