#pragma once

// The queue of sub-transfers that the rails to one peer share.

#include <array>
#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "engine/os/executor.h"
#include "engine/rdma/keys.h"
#include "engine/transport/copy_scope.h"
#include "engine/transport/fair_queue.h"

namespace crossdock {

/// Cuts sub-transfers into slices for the rails to one peer. Each rail takes a slice when it has space for one, so a
/// slow rail gets fewer. Slices may finish in any order, but bytes count as finished only once all earlier bytes have.
/// The link makes a new striper whenever it stops its rails.
///
/// Thread-safe. Its mutex is a leaf lock. Under it, the striper wakes tasks and enters or leaves guards, but never
/// takes the peer's lock.
class Striper {
  struct Flow;

 public:
  /// A job gets no new slice while it has this many from its oldest unfinished slice on.
  static constexpr std::size_t kWindow = 256;

  /// One sub-transfer, and how far it has got.
  struct Job {
    std::shared_ptr<const SubTransfer> sub_transfer;
    /// The local keys, indexed by the tags of the local layout. Empty if the job goes through the rails' bounce
    /// buffers.
    SmallVector<std::shared_ptr<const Keys>> keys;

    // The striper's mutex guards the rest. After `close`, nothing changes it.
    Flow* flow = nullptr;
    std::uint64_t taken_bytes = 0;     ///< Slices have been taken up to here. It is -1 once the job is abandoned.
    std::uint64_t finished_bytes = 0;  ///< Every byte before this offset has been moved.
    /// For each slice from `finished_bytes` on: where it ends, and whether it has finished.
    std::vector<std::pair<std::uint64_t, bool>> window;
    bool queued = false;                                   ///< Whether the job is in its flow's queue.
    std::list<std::shared_ptr<Job>>::iterator list_entry;  ///< The job's place in `jobs_`.
  };

  struct Slice {
    std::shared_ptr<Job> job;
    std::uint64_t end = 0;  ///< The offset in the sub-transfer at which the slice ends.
    std::uint64_t nbytes = 0;
    std::unique_ptr<CopyScope> scope;  ///< Null if no slice could be made.
    std::optional<Error> failure;      ///< The reason for that, which the rail must report.
  };

  /// The largest slice that a rail can take now.
  struct SliceLimits {
    std::uint64_t bytes;
    /// The limit for a job with no keys. It is 0 if the rail has no bounce buffer free.
    std::uint64_t bounced_bytes;
    std::uint64_t runs;  ///< The limit holds for each side's runs.
  };

  /// What the striper knows of a rail that is up.
  struct RailLoad {
    NicPair pair;
    std::weak_ptr<os::Task> task;
    std::atomic<std::uint64_t> backlog = 0;  ///< The rail's bytes in flight.
  };

  void add_rail(std::shared_ptr<RailLoad> rail);
  void remove_rail(const RailLoad& rail);
  /// Removes the rail unless a job may need it, and returns whether it did.
  bool remove_if_unneeded(const RailLoad& rail);
  /// Queues the job, which has keys for the NICs that the affinity allows. Returns the least busy of the rails that are
  /// nearest to its memory, for the caller to wake, or null if no rail is up. For a large job, the striper itself wakes
  /// the other nearest rails.
  std::shared_ptr<os::Task> add(std::shared_ptr<Job> job, const Affinity& affinity);

  /// Returns the next slice for the rail between those NICs, if there is one.
  std::optional<Slice> take(NicPair pair, const SliceLimits& limits);
  /// Records that a slice has been moved. Returns whether that completed its job, which the caller must then report.
  bool finish(const Slice& slice, Instant now);

  /// Drops the queued jobs whose transfers are ending. A rail does that as it takes slices, but there may be no rail.
  void drop_ended();
  /// Removes and returns the jobs that have nothing in flight, and no keys for any of those pairs.
  std::vector<std::shared_ptr<Job>> take_unroutable(std::span<const NicPair> pairs);
  /// Whether a slice longer than any packet has finished.
  bool has_moved_bulk() const { return moved_bulk_; }
  Instant last_progress() const { return last_progress_.load(std::memory_order_relaxed); }
  /// Makes `take` and `finish` do nothing from now on. Returns the jobs that are incomplete.
  std::list<std::shared_ptr<Job>> close();

 private:
  using Queue = FairQueue<std::shared_ptr<Job>>;

  /// The jobs that have the same affinity. The nearest rails that are up carry them.
  struct Flow {
    explicit Flow(const Affinity& its_affinity) : affinity(its_affinity) {}

    Affinity affinity;
    /// Jobs that need bounce buffers have their own queue, so that they hold up no others.
    std::array<Queue, 2> queues;
    std::size_t rotation = 0;
  };

  /// Whether the flow has keys for that pair of NICs, and for no nearer rail that is up.
  bool is_nearest(const Flow& flow, NicPair pair) const;
  void wake_for(const Flow& flow, const RailLoad* except = nullptr) const;
  static Queue& queue_of(const Job& job);
  std::optional<Slice> take_from(Queue& queue, const SliceLimits& limits);
  static Slice make_slice(const std::shared_ptr<Job>& job, const SliceLimits& limits);
  void drop_if_ended(Job& job);

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::list<std::shared_ptr<Job>> jobs_;
  std::deque<Flow> flows_;
  std::vector<std::shared_ptr<RailLoad>> rails_;
  std::size_t rotation_ = 0;
  std::atomic<Instant> last_progress_;
  std::atomic<bool> moved_bulk_ = false;
};

}  // namespace crossdock
