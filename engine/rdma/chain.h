#pragma once

// Turns one slice into a chain of work requests.

#include <vector>

#include "engine/rdma/nic.h"
#include "engine/rdma/striper.h"

namespace crossdock {

/// The work requests of one slice. Runs that are adjacent in the owner's memory share one request, which gathers their
/// local bytes.
class Chain {
 public:
  /// How many runs a slice may have on each side, so that its chain fits a queue of that depth. The runs of the two
  /// sides may end at different places, each run may cross the end of a registered piece, and a write ends with a
  /// flush.
  static unsigned runs_that_fit(unsigned depth) { return std::max((depth - 1) / 4, 1U); }

  Chain(NicPair pair, const QueueLimits& limits) : pair_(pair), limits_(limits) {}

  /// Replaces the chain with that of the slice. The local bytes are in `bounce` if it is given, and otherwise in the
  /// memory that the job's keys cover. Throws Malformed if the owner's keys don't cover the slice.
  void build(const Striper::Slice& slice, const Sge* bounce);
  /// Appends a read of the last byte that was written. A NIC may acknowledge a write before its bytes have crossed the
  /// PCIe bus, but a read can't overtake the write.
  void add_flush(const Sge& scratch);

  std::span<const WorkRequest> requests() const { return requests_; }
  std::span<const Sge> sges() const { return sges_; }

 private:
  NicPair pair_;
  QueueLimits limits_;
  std::vector<WorkRequest> requests_;
  std::vector<Sge> sges_;
  std::uint64_t end_ = 0;  ///< Where the last request ends in the owner's memory.
};

}  // namespace crossdock
