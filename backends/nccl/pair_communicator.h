#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <thread>

#include "backends/nccl/communicator_limit.h"
#include "backends/nccl/library.h"
#include "backends/nccl/staging_queue.h"
#include "engine/transport/backend.h"
#include "engine/transport/framed_stream.h"

namespace crossdock::nccl {

/// What the first card on a socket to this backend says that the socket is for.
enum class SocketPurpose : std::uint8_t { communicator = 1, connection = 2 };

/// The one communicator of two endpoints, and the socket that orders its work.
///
/// Parcels move in rounds. Each side announces what it sends in the next round, perhaps nothing, and launches the round
/// as one group once it has both lists. So the two launch the same work in the same order, which can't deadlock, and no
/// kernel spins for a peer that hasn't just spoken. It has its own thread, since aborting may block for long.
class PairCommunicator {
 public:
  /// The dialler is rank 0. The other side has read the first card.
  PairCommunicator(const BackendContext& context, CommunicatorLimit& limit, FramedStream socket, bool dialled);
  /// Waits for the thread.
  ~PairCommunicator();

  const std::shared_ptr<StagingQueue>& staging_queue() const { return staging_queue_; }
  bool dialled() const { return dialled_; }
  bool ended() const { return ended_; }

 private:
  enum class Opcode : std::uint8_t { id = 1, round = 2, room = 3, done = 4 };

  struct Round {
    std::vector<StagingQueue::Item> outgoing;
    std::vector<StagingQueue::Item> incoming;
    std::unique_ptr<GpuWork> work;
    bool ended_here = false;
  };

  void live();
  void run();
  void join();
  void listen();
  void announce();
  void launch();
  void collect();
  void sleep(bool busy);
  /// How long a sleep with no work may last; nothing for no limit.
  std::optional<Duration> idle_nap();

  const BackendContext context_;
  CommunicatorLimit& limit_;
  const bool dialled_;
  const std::shared_ptr<StagingQueue> staging_queue_ = std::make_shared<StagingQueue>();
  std::atomic<bool> ended_ = false;

  // The thread's own.
  std::optional<FramedStream> socket_;
  int device_ = 0;
  std::shared_ptr<void> stream_;
  std::optional<Communicator> communicator_;
  std::deque<std::vector<StagingQueue::Item>> ours_;  ///< Announced, and not yet launched.
  std::deque<std::vector<StagingQueue::Item>> theirs_;
  std::deque<Round> rounds_;
  bool launching_ = false;  ///< NCCL has yet to queue the last round.
  std::uint32_t their_room_ = StagingQueue::kBuffers;
  std::size_t ended_there_ = 0;  ///< Of `rounds_`, from the first on.
  Instant last_progress_ = Clock::now();

  std::thread thread_;
};

}  // namespace crossdock::nccl
