#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/control/peer_table.h"
#include "engine/device/staging.h"
#include "engine/initiator/counters.h"
#include "engine/initiator/deadlines.h"
#include "engine/initiator/route_table.h"
#include "engine/initiator/send_state.h"
#include "engine/memory/region.h"
#include "engine/os/settings.h"
#include "engine/owner/export_table.h"
#include "engine/owner/notification_queue.h"
#include "engine/owner/served_state.h"

namespace crossdock {

/// One endpoint's parts. One lock guards all protocol state; data moves outside it, behind gates.
///
/// Handles and states refer to the core, and the core to them. `close` breaks those cycles and stops the threads, so
/// whoever drops the last reference has only memory to free.
struct Core : std::enable_shared_from_this<Core> {
  explicit Core(const EndpointOptions& options);
  ~Core();

  /// The second half of construction, for what needs a shared pointer.
  void start();
  /// Throws a timeout if a ticket can't be fenced. With `regardless`, the threads stop all the same.
  /// Otherwise it throws the first error of a detached transfer, once it has closed.
  void close(CloseTimeout timeout, bool regardless);

  void require_own_process() const;
  /// For the user's threads.
  std::unique_lock<std::mutex> lock();
  /// As `lock`, and throws std::invalid_argument if the endpoint is closed.
  std::unique_lock<std::mutex> enter();

  /// Runs the function under the lock: soon, or at `when`. Safe under any lock.
  void defer(std::function<void()> function, Instant when = {});
  /// Destroys the object where it does no harm if that blocks, as unmapping can.
  template <class T>
  void discard(T object) {
    blocking_pool.post([kept = std::make_shared<T>(std::move(object))] {});
  }

  /// For calls and epochs. It only grows, even for a peer that was forgotten and met again.
  std::uint64_t next_number() { return ++last_number_; }
  Backend* backend_named(std::string_view wanted) const;
  BackendSet only(const Backend& backend) const;
  std::vector<std::string> transports() const;
  EndpointInfo card_for(const PeerState& peer) const;

  // Constant once started.
  const os::ForkGuard fork_guard;
  const Settings settings;
  const Incarnation incarnation;
  const std::uint64_t salt = address_salt();
  const std::string name;
  std::string address;
  bool uses_local_sockets = false;
  std::map<std::string_view, std::string> obstacles;  ///< Of the backends that were wanted, and can't be used.
  const std::shared_ptr<ControlPage> page;

  // These have locks of their own.
  Staging staging;
  os::Executor loop;           ///< One thread: control, and small messages.
  os::Executor blocking_pool;  ///< One thread: what may block.
  os::Executor workers;        ///< Bulk data.
  os::Executor connect_pool;   ///< Making and ending connections on a fabric, which may wait for its network.
  RegistrationCache cache;
  std::vector<std::unique_ptr<Backend>> backends;  ///< The best first.

  std::mutex mutex;
  std::condition_variable changed;  ///< A connection was made or lost.
  bool closed = false;
  Regions regions{*this};
  Exports exports{*this};
  Connections connections{*this};
  Service service{*this};
  Router router{*this};
  Counters meter;
  Transfers transfers{*this};
  Deadlines deadlines{*this};
  Inbox inbox;

  /// Set in a forked child, where the core must never be destroyed: its threads don't exist there.
  std::shared_ptr<Core> orphan;

 private:
  void choose_backends();
  void stop();

  std::uint64_t last_number_ = 0;
  std::mutex closing_;  ///< Never held while waiting for a fence, so that each closer keeps its own bound.
  bool stopped_ = false;
};

}  // namespace crossdock
