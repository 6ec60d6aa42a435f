#pragma once

// Links move a transfer's bytes in any order, and several at once. These make the result that of a plain loop over a
// snapshot of the source: where the target names a byte twice the last value wins, and a source that overlaps its
// target is read first.

#include <memory>
#include <optional>

#include "crossdock/layout.h"

namespace crossdock {

struct Grant;
struct TransferState;

/// What a process adds to its addresses before it shows them to a holder. The holder can then tell which bytes of its
/// tickets are the same, or are its own, without learning where they are.
std::uint64_t address_salt();

/// Where a ticket's bytes are, by its owner's salted addresses. Immutable.
struct Placement {
  explicit Placement(const Grant& grant);

  Layout layout;
  std::uint64_t low = ~std::uint64_t{0};
  std::uint64_t high = 0;
};

/// A copy of a transfer's two sides, which can be examined without the endpoint's lock.
class AliasCheck {
 public:
  /// Under the lock, once every ticket is confirmed and before any byte has been given to a link.
  explicit AliasCheck(TransferState& operation);

  /// Finds the bytes that the target names twice, while the links move all of it, and has their last values sent again
  /// afterwards. The caller has raised the operation's `local_work`. It is the posting thread, and holds no lock.
  void resend_repeats_unlocked() const;
  /// As above, for any other thread, under the lock.
  void resend_repeats() const;

  /// Returns true if the sides are known to share no byte. Otherwise the transfer is resumed once that is known, or
  /// once a buffer stands between them. Under the lock.
  bool separate() const;

 private:
  struct Round;

  bool add_remote_addresses(Layout& addresses, std::uint64_t max_runs) const;
  /// These return nothing if the answer costs more than `max_runs`.
  std::optional<Round> find_repeats(std::uint64_t max_runs) const;
  std::optional<bool> overlap(std::uint64_t max_runs) const;
  void finish_search(Round round) const;
  void search_on_worker() const;
  void stage() const;

  std::shared_ptr<TransferState> operation_;
  Layout local_;
  Layout remote_;
  SmallVector<std::shared_ptr<const Placement>> placements_;
};

/// Quick tests, under the lock, of a transfer whose tickets are confirmed. False is certain.
bool may_repeat_target(const TransferState& operation);
bool may_overlap_itself(const TransferState& operation);

}  // namespace crossdock
