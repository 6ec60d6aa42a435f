#pragma once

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

namespace crossdock {

class RailLink;

/// The holder's end of the queues between one NIC here and one of a peer. It proves them with an empty write, and then
/// carries the slices that it takes. It works outside the peer's lock, so rails run on as many threads as there
/// are.
class Rail final : public os::Task {
 public:
  /// `parting` is dropped, under the peer's lock, once the rail touches no memory any more.
  Rail(RailLink& link, PeerState& peer, NicSet& nics, NicPair pair, std::shared_ptr<Striper> striper,
       std::shared_ptr<void> parting);

  NicPair pair() const { return seat_->pair; }
  /// Under the peer's lock.
  void join(std::string card);
  /// It ends at its next step. Safe under any lock.
  void stop();

 private:
  enum class Stage : std::uint8_t { opening, calling, proving, up };

  struct InflightSlice {
    Striper::Slice slice;  ///< With no job, the empty write.
    Sge bounce;
    std::size_t works = 0;
    Instant posted;
  };
  struct Queue {
    std::deque<InflightSlice> flights;
    std::size_t works = 0;
  };

  /// Made and destroyed off the workers, since that may block. Destroyed in reverse: the NIC lets go before the memory.
  struct Resources {
    std::optional<os::Mapping> scratch;
    std::unique_ptr<MemoryRegion> scratch_key;
    std::unique_ptr<QueuePairs> wire;
  };

  os::Next step() override;
  os::Next turn();
  /// These two return whether the stage is over.
  bool open();
  bool prove();
  /// These two return whether they did anything.
  bool collect();
  bool feed();
  void land(InflightSlice flight, Instant now);
  bool prepare_next();
  void launch(Queue& queue, InflightSlice flight, std::span<const WorkRequest> works, std::span<const Sge> segments);
  void report_landed();
  bool carries_cancelled() const;
  void end(const std::optional<Error>& why);
  void release();

  RailLink& link_;
  const std::shared_ptr<PeerState> peer_;
  const BackendContext& context_;
  NicSet& nics_;
  const std::shared_ptr<Striper> striper_;
  const std::shared_ptr<Striper::RailLoad> seat_ = std::make_shared<Striper::RailLoad>();
  std::shared_ptr<void> parting_;
  std::optional<std::string> their_card_;  ///< Guarded by the peer's lock.
  std::atomic<bool> stopping_ = false;

  Stage stage_ = Stage::opening;
  Pacer pacer_;
  std::vector<Queue> queues_;
  std::optional<InflightSlice> next_;  ///< Its works are in `chain_`, and wait for room.
  std::optional<Chain> chain_;
  std::vector<std::shared_ptr<const SubTransfer>> landed_;
  std::size_t flights_ = 0;
  std::uint64_t bytes_out_ = 0;
  Instant last_event_;
  Instant last_posted_;
  bool armed_ = false;
  int events_ = -1;

  Sge scratch_;
  std::vector<std::uint64_t> free_bounces_;
  /// Destroyed before the flights above. Shared only with errands, which end before anything is posted.
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
  std::shared_ptr<os::BlockingTask> registering_;
  std::shared_ptr<os::BlockingTask> opening_;
  std::shared_ptr<os::BlockingTask> joining_;
  QueueLimits limits_;
};

}  // namespace crossdock
