#pragma once

// How many TCP data connections one endpoint may hold.

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "engine/os/clock.h"

namespace crossdock {

/// The file descriptors of this process.
struct DescriptorUse {
  std::uint64_t limit = 0;
  std::uint64_t in_use = 0;  ///< Before Linux 6.2, this counts only those below the lowest free number.

  static DescriptorUse now();
};

/// Keeps the data connections that an endpoint has dialled and accepted within half of the descriptor limit, and shares
/// them evenly among the peers. Thread-safe.
///
/// An extra connection only adds speed, and may be refused. Any other is one that its peer needs in order to make
/// progress, so it is always admitted, and another connection is asked to close in its stead.
class ConnectionBudget : public std::enable_shared_from_this<ConnectionBudget> {
 public:
  /// The budget calls these under its own lock, from any thread.
  class Member {
   public:
    virtual void ask_to_close() = 0;
    virtual Instant last_progress() const = 0;

   protected:
    ~Member() = default;
  };

  /// A connection's place in the budget, which lasts until the pointer is dropped.
  using Lease = std::shared_ptr<void>;

  explicit ConnectionBudget(std::function<DescriptorUse()> descriptors = DescriptorUse::now)
      : descriptors_(std::move(descriptors)) {}

  /// Returns null if the connection is refused. Connections with the same `peer` have one share between them.
  Lease admit(Member& member, const void* peer, bool extra);

 private:
  struct Entry {
    Member* member;
    bool extra;
  };
  using Entries = std::list<Entry>;

  /// Asks one extra connection to close, of the peer that has the most connections, if it has over `more_than`.
  bool close_an_extra(std::size_t more_than);
  bool close_least_recent();
  void close(const void* peer, Member& member);
  void remove(const void* peer, const Member& member);

  const std::function<DescriptorUse()> descriptors_;
  std::mutex mutex_;
  std::map<const void*, Entries> peers_;  ///< Without the connections that have been asked to close.
  std::size_t count_ = 0;                 ///< Of those entries.
};

}  // namespace crossdock
