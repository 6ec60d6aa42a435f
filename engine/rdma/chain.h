#pragma once

#include <vector>

#include "engine/rdma/nic.h"
#include "engine/rdma/striper.h"

namespace crossdock {

/// The works of one slice. Runs that are adjacent in the owner's memory share a work, and are gathered.
class Chain {
 public:
  /// Each run may cross the end of a registered piece, on either side; and a write ends with one more work.
  static unsigned runs_that_fit(unsigned depth) { return std::max((depth - 1) / 4, 1U); }

  Chain(NicPair pair, const QueueLimits& limits) : pair_(pair), limits_(limits) {}

  /// With no segment given, the job's keys name the local memory. Throws Malformed if the owner's keys don't fit.
  void build(const Striper::Slice& slice, const Sge* bounce);
  /// Reads the last byte back. A NIC acknowledges a write before it has crossed the bus, but a read can't overtake it.
  void add_flush(const Sge& scratch);

  std::span<const WorkRequest> works() const { return works_; }
  std::span<const Sge> segments() const { return segments_; }

 private:
  NicPair pair_;
  QueueLimits limits_;
  std::vector<WorkRequest> works_;
  std::vector<Sge> segments_;
  std::uint64_t end_ = 0;  ///< Of the last work, in the owner's memory.
};

}  // namespace crossdock
