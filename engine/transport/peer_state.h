#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "engine/os/mutex.h"
#include "engine/os/tcp_paths.h"
#include "engine/transport/context.h"

namespace crossdock {

/// The lock of one peer. engine/os/mutex.h has the lock order.
class PeerMutex {
 public:
  void lock() { mutex_.lock(); }
  void unlock() { deferred_.empty() ? mutex_.unlock() : unlock_and_run(); }

  /// Has the thread that holds the lock call the function once it has let go. This is for work that must not be done
  /// under a lock, and that is too short to be worth waking another thread for. The function must not wait.
  void after_unlock(std::function<void()> function) { deferred_.push_back(std::move(function)); }

 private:
  void unlock_and_run() noexcept;

  os::RankedMutex<os::LockRank::peer> mutex_;
  std::vector<std::function<void()>> deferred_;
};

/// What a Peer refers to: another endpoint's identity, and the lock that guards all state about that endpoint. The
/// layers above each keep their own part of that state, and engine/endpoint/peer_parts.h puts the parts together.
///
/// Whoever takes the lock keeps the peer alive until it has let go.
class PeerState : public std::enable_shared_from_this<PeerState> {
 public:
  /// `addresses` has commas between them.
  PeerState(const BackendContext& context, Incarnation incarnation, std::string name, std::string addresses);
  virtual ~PeerState() = default;

  // Any thread may call these.
  const BackendContext& context() const { return context_; }
  Incarnation incarnation() const { return incarnation_; }
  const std::string& name() const { return name_; }
  /// The first of its addresses.
  const std::string& address() const { return address_; }
  /// Throws if the addresses are not valid, or none can be dialled from this endpoint's own.
  const std::shared_ptr<os::TcpPaths>& tcp_paths();
  /// The name, made safe for a message.
  const std::string& label() const { return label_; }
  PeerMutex& mutex() { return mutex_; }

  /// Returns a pointer to one of the peer's parts, which keeps the whole peer alive.
  template <class Part>
  std::shared_ptr<Part> share(Part& part) {
    return {shared_from_this(), &part};
  }

  /// Runs the function on the endpoint's loop, under the peer's lock: soon, or at `when`. Safe under any lock.
  void defer(std::function<void()> function, Instant when = {});

  // These are called under the lock.
  /// Logs the warning, unless it has been logged for this peer before.
  void warn(const std::string& warning);
  /// What went wrong with the last connection, for timeouts' messages and `explain`.
  const std::string& last_failure() const { return last_failure_; }
  void set_last_failure(std::string failure) { last_failure_ = std::move(failure); }

 private:
  const BackendContext& context_;
  const Incarnation incarnation_;
  const std::string name_;
  const std::string addresses_;
  const std::string address_;
  const std::string label_;
  std::mutex paths_mutex_;  ///< A leaf lock, for making `tcp_paths_`.
  std::shared_ptr<os::TcpPaths> tcp_paths_;
  PeerMutex mutex_;
  std::set<std::string> warnings_;
  std::string last_failure_;
};

}  // namespace crossdock
