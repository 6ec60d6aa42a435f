#pragma once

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

/// Shares sub_transfers out among the rails to one peer. Each rail takes a slice when it has room, so a slow one gets
/// less. Slices finish in any order, and count only once all before them have. It lasts until its rails are given up.
/// Thread-safe, and never takes the peer's lock.
class Striper {
  struct Flow;

 public:
  /// Slices of one sub_transfer that may be out at once.
  static constexpr std::size_t kWindow = 256;

  struct Job {
    std::shared_ptr<const SubTransfer> sub_transfer;
    /// By the tags of its local layout. Empty if it goes through a rail's bounce buffers.
    SmallVector<std::shared_ptr<const Keys>> keys;

    // Guarded by the striper.
    Flow* flow = nullptr;
    std::uint64_t claimed = 0;
    std::uint64_t published = 0;
    /// The ends of the slices from `published` on, and whether each has finished.
    std::vector<std::pair<std::uint64_t, bool>> window;
    bool queued = false;
    std::list<std::shared_ptr<Job>>::iterator listed;
  };

  struct Slice {
    std::shared_ptr<Job> job;
    std::uint64_t end = 0;
    std::uint64_t nbytes = 0;
    std::unique_ptr<CopyScope> scope;  ///< Null if the sub_transfer has failed,
    std::optional<Error> failure;      ///< for this reason.
  };

  struct SliceLimits {
    std::uint64_t bytes;
    std::uint64_t bounced_bytes;  ///< 0 if it has no bounce buffer free.
    std::uint64_t runs;           ///< On each side.
  };

  /// A rail that is up.
  struct RailLoad {
    NicPair pair;
    std::weak_ptr<os::Task> task;
    std::atomic<std::uint64_t> backlog = 0;
  };

  void seat(std::shared_ptr<RailLoad> seat);
  void unseat(const RailLoad& seat);
  /// Returns the least busy rail that suits the job, if any is up, and leaves it asleep. Wakes others for a large job.
  std::shared_ptr<os::Task> add(std::shared_ptr<Job> job, const Affinity& affinity);

  std::optional<Slice> take(NicPair pair, const SliceLimits& limits);
  /// Returns whether that completed the job, which the caller must then report.
  bool finish(const Slice& slice, Instant now);

  /// Lets go of the queued jobs whose transfers have ended, which no rail may come to take.
  void drop_ended();
  /// Whether a slice longer than any packet has finished.
  bool has_moved_bulk() const { return moved_bulk_; }
  bool idle() const;
  Instant last_progress() const { return last_progress_.load(std::memory_order_relaxed); }
  /// Nothing is taken or finished any more. Returns the jobs that are incomplete.
  std::list<std::shared_ptr<Job>> close();

 private:
  using Queue = FairQueue<std::shared_ptr<Job>>;

  /// The jobs whose memories lie alike. The nearest rails that are up carry them.
  struct Flow {
    explicit Flow(const Affinity& its_affinity) : affinity(its_affinity) {}

    Affinity affinity;
    std::array<Queue, 2> queues;  ///< Those that wait for bounce buffers hold up no others.
    std::size_t turn = 0;
  };

  bool suits(const Flow& flow, NicPair pair) const;
  void wake_for(const Flow& flow, const RailLoad* except = nullptr) const;
  static Queue& queue_of(const Job& job);
  std::optional<Slice> take_from(Queue& queue, const SliceLimits& limits);
  static Slice cut(const std::shared_ptr<Job>& job, const SliceLimits& limits);
  void drop_if_ended(Job& job);

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::list<std::shared_ptr<Job>> jobs_;
  std::deque<Flow> flows_;
  std::vector<std::shared_ptr<RailLoad>> seats_;
  std::size_t turn_ = 0;
  std::atomic<Instant> last_progress_;
  std::atomic<bool> moved_bulk_ = false;
};

}  // namespace crossdock
