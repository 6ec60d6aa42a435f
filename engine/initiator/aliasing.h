#pragma once

// Links move a transfer's bytes in any order, and several at once. The checks here make the result that of a plain loop
// over a snapshot of the source. Where the target names a byte twice, the last value wins. A source that overlaps its
// target is read first.

#include <memory>
#include <optional>

#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// Quick tests of a transfer whose tickets are confirmed, under the peer's lock. A false result is certain.
bool may_repeat_target(const PeerTransfer& transfer);
bool may_overlap_itself(const PeerTransfer& transfer);

/// A copy of a transfer's two sides, which can be examined without the peer's lock.
class AliasCheck {
 public:
  /// Made under the lock, once every ticket is confirmed and before any byte has been given to a link.
  explicit AliasCheck(PeerTransfer& transfer);

  /// Finds the bytes that the target names twice, while the links move all of it, and has their last values sent again
  /// afterwards. The caller has set the transfer's `local_work`. It is the posting thread, and holds no lock.
  void resend_repeats_unlocked() const;
  /// Does the same for any other thread, under the lock.
  void resend_repeats() const;

  /// Returns true if the two sides are known to share no byte. Otherwise the transfer is resumed once that is known, or
  /// once a bounce buffer stands between them. Called under the lock.
  bool separate() const;

 private:
  struct Round;

  bool add_remote_addresses(Layout& addresses, std::uint64_t max_runs) const;
  /// These two return nothing if the answer would cost more than `max_runs`.
  std::optional<Round> find_repeats(std::uint64_t max_runs) const;
  std::optional<bool> overlap(std::uint64_t max_runs) const;
  void finish_search(Round round) const;
  void search_on_worker() const;
  void insert_bounce_buffer() const;

  std::shared_ptr<PeerTransfer> transfer_;
  RegionTable& regions_;
  Layout local_;
  Layout remote_;
  SmallVector<std::shared_ptr<const SaltedLayout>> salted_;
};

}  // namespace crossdock
