#pragma once

// A rail: the holder's end of the queue pairs between one local NIC and one NIC of a peer.

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "engine/os/blocking_task.h"
#include "engine/os/mapping.h"
#include "engine/rdma/chain.h"
#include "engine/rdma/nic_set.h"
#include "engine/rdma/pacer.h"
#include "engine/rdma/rail_timeouts.h"

namespace crossdock {

class RailLink;

/// A task that connects the queue pairs, tests them with an empty write, and then carries the slices that it takes from
/// the striper. It takes the peer's lock only to report, so the rails to one peer run on several threads at once.
class Rail final : public os::Task {
 public:
  /// The rail drops `unfinished_jobs`, under the peer's lock, once its queue pairs can touch no memory any more.
  Rail(RailLink& link, PeerState& peer, NicSet& nics, NicPair pair, const RailTimeouts& timeouts,
       std::shared_ptr<Striper> striper, std::shared_ptr<void> unfinished_jobs);

  NicPair pair() const { return load_->pair; }
  /// Gives the rail the address of the owner's queue pairs. Called under the peer's lock.
  void connect(std::string address);
  /// Makes the rail end at its next step. Safe under any lock.
  void stop();

 private:
  enum class Stage : std::uint8_t {
    opening,     ///< Making the queue pairs, and registering the scratch memory.
    connecting,  ///< Waiting for the owner's address, and connecting to it.
    probing,     ///< Waiting for an empty write on each queue pair to complete.
    up,
  };

  struct InflightSlice {
    Striper::Slice slice;  ///< A slice with no job stands for the probe's empty write.
    Sge bounce;            ///< The bounce buffer that holds the local bytes, if its length isn't 0.
    Sge flush;  ///< If its length isn't 0, the slice is a read that is visible only once the NIC has read this byte.
    std::size_t requests = 0;
    Instant posted;
  };
  struct Queue {
    std::deque<InflightSlice> slices;
    std::size_t requests = 0;
  };

  /// Making and destroying these may block, so the workers do neither. The queue pairs come last so that they are
  /// destroyed first, before the memory that they use.
  struct Resources {
    std::optional<os::Mapping> scratch;
    std::unique_ptr<MemoryRegion> scratch_region;
    std::unique_ptr<MemoryRegion> sink_region;  ///< The byte of the scratch memory to which `loopback` writes.
    std::unique_ptr<QueuePairs> queue_pairs;
    /// Only a NIC with Data Direct has this queue pair, which is connected to itself. It flushes reads.
    std::unique_ptr<QueuePairs> loopback;
  };

  os::Next step() override;
  os::Next progress();
  os::Next wait_for_work();
  os::Next wait_for_completions();
  /// These two each advance one stage, and return whether that stage is over.
  bool open();
  bool connect_and_probe();
  /// These two return whether they did anything.
  bool poll_completions();
  bool post_slices();
  bool poll_flushes();
  void post_flush(InflightSlice inflight);
  Sge flush_for(const Striper::Slice& slice) const;
  void complete_slice(InflightSlice inflight, Instant now);
  bool prepare_next();
  void post_chain(Queue& queue, InflightSlice inflight, std::span<const WorkRequest> requests,
                  std::span<const Sge> sges);
  void report_completions();
  bool carries_cancelled() const;
  void end(const std::optional<Error>& failure);
  void release();

  RailLink& link_;
  const std::shared_ptr<PeerState> peer_;
  const BackendContext& context_;
  NicSet& nics_;
  const RailTimeouts timeouts_;
  const std::shared_ptr<Striper> striper_;
  const std::shared_ptr<Striper::RailLoad> load_ = std::make_shared<Striper::RailLoad>();
  std::shared_ptr<void> unfinished_jobs_;
  std::optional<std::string> their_address_;  ///< Guarded by the peer's lock.
  std::atomic<bool> stopping_ = false;

  // Only the task's own steps use the rest, and then `release`.
  Stage stage_ = Stage::opening;
  Pacer pacer_;
  std::vector<Queue> queues_;
  std::deque<InflightSlice> flushing_;  ///< Reads that have completed, and whose flush is in flight.
  std::optional<InflightSlice> next_;   ///< A slice whose requests are in `chain_`, and wait for space in a queue.
  std::optional<Chain> chain_;
  std::vector<std::shared_ptr<const SubTransfer>> completed_;  ///< Completed, and not yet reported to the engine.
  std::size_t inflight_count_ = 0;
  std::uint64_t inflight_bytes_ = 0;
  Instant last_event_;
  Instant last_posted_;
  Instant idle_check_;
  bool armed_ = false;
  int event_fd_ = -1;

  Sge scratch_;
  std::vector<std::uint64_t> free_bounce_buffers_;
  /// The resources are declared after the slices in flight, so that the queue pairs are destroyed before the slices
  /// release their memory. Only the blocking tasks below share them, and those end before anything is posted.
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
  std::shared_ptr<os::BlockingTask> opening_;
  std::shared_ptr<os::BlockingTask> connecting_;
  QueueLimits limits_;
};

}  // namespace crossdock
