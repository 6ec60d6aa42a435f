#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/owner/export_table.h"

namespace crossdock {

/// Waits for withdrawn tickets to be fenced, and ends the transfers that stand for those revokes. Thread-safe. The
/// caller holds no lock.
class Revoker {
 public:
  Revoker(ExportTable& exports, os::Executor& loop);

  /// Returns a transfer that succeeds once all of the tickets are retired. If it times out they stay revoked, and the
  /// fencing goes on.
  Transfer fence(Exports withdrawn, Duration timeout);

  /// Ends the revokes that are waiting, after the endpoint's threads have stopped.
  void stop();

 private:
  class Revocation;

  os::Next poll();
  void time_out(Revocation& revocation);

  ExportTable& exports_;
  const std::shared_ptr<os::Task> poller_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Revocation>> waiting_;
  Instant last_began_;
  bool stopped_ = false;
};

}  // namespace crossdock
