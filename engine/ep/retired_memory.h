#pragma once

// Keeps the memory of a membership that has ended until no peer can touch it.

#include <string>
#include <vector>

#include "engine/ep/membership.h"

namespace crossdock::ep {

/// A peer that was masked, or that is slow to leave, may still have this rank's buffers mapped. They may be freed only
/// once the revocation of each of their tickets has succeeded.
class RetiredMemory {
 public:
  /// `close_timeout` is how long the group's first `close` waits for the revocations.
  RetiredMemory(const Membership& membership, Duration close_timeout);

  /// Starts to revoke each ticket that is neither revoked nor being revoked. So a later call retries after a timeout.
  void revoke(Endpoint& endpoint);
  /// Waits for the revocations to end, or for the deadline. Returns whether the memory is fenced.
  bool wait_until(Instant deadline, const Poll& poll) const;
  /// Frees the memory if it is fenced, and returns whether it was.
  bool free_if_fenced() const;
  Duration close_timeout() const { return close_timeout_; }

 private:
  bool is_fenced() const;

  std::vector<std::string> tickets_;
  std::vector<Transfer> revocations_;
  std::vector<Region> regions_;
  Duration close_timeout_;
};

}  // namespace crossdock::ep
