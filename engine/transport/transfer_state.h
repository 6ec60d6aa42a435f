#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "crossdock/small_vector.h"
#include "crossdock/transfer.h"
#include "engine/os/clock.h"
#include "engine/os/fd.h"

namespace crossdock {

/// Stands for all transfers that have failed of one cause since the user last learnt of that cause. A cause is the loss
/// or silence of a peer, or another fault of one ticket. Closing raises it if no handle can.
struct FailureReport {
  FailureReport(Error first, Instant posted) : error(std::move(first)), first_posted(posted) {}

  const Error error;
  const Instant first_posted;
  std::atomic<bool> detached = false;  ///< One of the transfers has no handle left.
  std::atomic<bool> seen = false;      ///< The user knows that one of the transfers has ended.
};

/// What a Transfer refers to: the outcome, and the threads and watchers that wait for it. Thread-safe.
///
/// The initiator derives transfers to peers from it, and the owner derives revocations.
class TransferState {
 public:
  /// A transport that carried some of the bytes, and how it did.
  struct Path {
    std::string_view transport;
    std::string_view name;

    bool operator==(const Path&) const = default;
  };
  using Paths = SmallVector<Path>;
  using Watchers = std::vector<std::weak_ptr<Watcher>>;

  explicit TransferState(std::uint64_t nbytes) : nbytes_(nbytes) {}
  /// Makes a transfer that has succeeded already.
  TransferState(std::uint64_t nbytes, Path path) : paths_(path), nbytes_(nbytes), state_(kEnded) {}
  virtual ~TransferState() = default;

  std::uint64_t nbytes() const { return nbytes_; }
  bool ended() const { return (state_.load(std::memory_order_acquire) & kEnded) != 0; }
  bool succeeded() const { return ended() && !error_; }

  /// These two are final once the transfer has ended. Until then, only the derived class may touch them.
  const std::optional<Error>& error() const { return error_; }
  const std::optional<std::uint64_t>& value() const { return value_; }

  /// Throws in a forked child, where no thread would ever end the transfer.
  void require_own_process() const;

  /// Returns whether the transfer ended before the deadline.
  bool wait_until(Instant deadline);
  void watch(const std::shared_ptr<Watcher>& watcher);

  /// Makes the transfer fail, unless it is ending already. Returns whether it did. The caller holds no lock.
  virtual bool abort(const Error& /*why*/) { return false; }
  virtual Paths paths() const { return paths_; }

  // A transfer is detached once its last handle has been dropped.
  void add_handle() { ++handles_; }
  void drop_handle();
  bool detached() const { return handles_ == 0; }
  /// Null unless the transfer has failed in a way that closing would report.
  std::shared_ptr<FailureReport> report() const { return has_report_ ? report_ : nullptr; }
  /// Called at most once, before the transfer ends. With `raised`, closing raises the report if this is detached.
  void set_report(std::shared_ptr<FailureReport> report, bool raised = true);

 protected:
  /// Lets a waiting thread do the transfer's work for a moment, which saves two thread switches.
  virtual void assist(Instant /*deadline*/) {}

  /// Publishes the outcome and wakes the waiters. The caller must tell the watchers, with no lock held.
  [[nodiscard]] Watchers end();
  static void tell(const Watchers& watchers);

  Paths paths_;
  std::optional<Error> error_;
  std::optional<std::uint64_t> value_;

 private:
  // The bits of `state_`. The last two spare an ordinary transfer a system call and a lock.
  static constexpr std::uint32_t kEnded = 1, kAwaited = 2, kWatched = 4;

  Watchers take_watchers();

  const std::uint64_t nbytes_;
  const os::ForkGuard fork_guard_;
  std::atomic<std::uint32_t> state_ = 0;  ///< The futex that waiters sleep on.
  std::atomic<std::uint32_t> handles_ = 1;
  std::atomic<bool> has_report_ = false;
  bool report_raised_ = false;
  std::shared_ptr<FailureReport> report_;
  std::mutex watchers_mutex_;
  Watchers watchers_;
};

/// The error for a call on an object that a forked child has inherited.
Error inherited_endpoint();

}  // namespace crossdock
