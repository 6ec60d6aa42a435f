#pragma once

#include <memory>

#include "engine/initiator/route_table.h"
#include "engine/initiator/transfer_index.h"

namespace crossdock {

/// The short path for the most common small transfer: one run of host memory, to or from one run of a ticket whose
/// route is known and lets this thread copy. Nothing is planned or queued, and the thread writes no memory that
/// transfers to other peers write, so such transfers scale with the cores.
class InlineCopier {
 public:
  InlineCopier(Pairing& pairing, const RegionTable& regions, ActiveTransfers& active, const Failover& failover,
               CounterShard& counters)
      : pairing_(pairing), regions_(regions), active_(active), failover_(failover), counters_(counters) {}

  /// Copies the bytes, and returns the ended transfer. The spans have the same length, and the caller holds no lock.
  ///
  /// It returns null if anything is unusual or goes wrong. The caller then posts the transfer as any other, which
  /// copies all of it again or reports the error.
  std::shared_ptr<TransferState> try_copy(Action action, const Span& local, const RemoteSpan& remote);

 private:
  /// Null unless a copy may start now. Called under the peer's lock.
  std::shared_ptr<const TicketRoute> admit(Action action, const RegionState& region, const Pattern& local,
                                           const RemoteState& remote);

  Pairing& pairing_;
  const RegionTable& regions_;
  ActiveTransfers& active_;
  const Failover& failover_;
  CounterShard& counters_;
};

}  // namespace crossdock
