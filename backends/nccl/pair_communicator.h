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

/// The first byte of the first setup frame, which says what a socket to this backend is for.
enum class SocketPurpose : std::uint8_t { communicator = 1, connection = 2 };

/// The one NCCL communicator between two endpoints, with the socket on which they agree on its work.
///
/// Staging buffers move in rounds. Each side announces the list of buffers that it sends in the next round, which may
/// be empty. Once a side has both lists, it launches the round as one NCCL group. The two sides thus launch the same
/// work in the same order, which can't deadlock. Nor does a kernel spin unless the peer has just shown that it runs.
///
/// The communicator has a thread of its own, because aborting it may block for a long time.
class PairCommunicator {
 public:
  /// The side that has dialled is rank 0. The other side has already read the socket's first frame.
  PairCommunicator(const BackendContext& context, CommunicatorLimit& limit, FramedStream socket, bool dialled);
  /// Aborts the communicator, and waits for its thread.
  ~PairCommunicator();

  const std::shared_ptr<StagingQueue>& staging_queue() const { return staging_queue_; }
  bool dialled() const { return dialled_; }
  /// Whether the thread has finished its work, so that the destructor returns quickly.
  bool ended() const { return ended_; }

 private:
  /// The first byte of each later frame on the socket.
  enum class Opcode : std::uint8_t {
    unique_id = 1,
    round = 2,    ///< The list of buffers that the sender sends in the next round.
    credits = 3,  ///< How many of its incoming buffers the sender has freed.
    done = 4,     ///< The sender's kernel for its oldest round has ended.
  };

  struct Round {
    std::vector<StagingQueue::Item> outgoing;
    std::vector<StagingQueue::Item> incoming;
    std::unique_ptr<GpuWork> work;
    bool ended_here = false;
  };

  void thread_main();
  /// Runs until the communicator fails or its queue is closed, and throws the reason.
  void run();
  void connect();
  void receive_frames();
  /// Sends the peer its credits, and this side's list for the next round if either side has buffers to send.
  void announce_round();
  void launch_round();
  void finish_rounds();
  /// With `busy`, this sleeps only briefly, and throws if nothing has progressed for too long.
  void wait_for_events(bool busy);
  /// Returns how long the thread may sleep when it has no work, or nothing if there is no limit.
  std::optional<Duration> idle_timeout();

  const BackendContext context_;
  CommunicatorLimit& limit_;
  const bool dialled_;
  const std::shared_ptr<StagingQueue> staging_queue_ = std::make_shared<StagingQueue>();
  std::atomic<bool> ended_ = false;

  // Only the thread touches these.
  std::optional<FramedStream> socket_;
  int device_ = 0;
  std::shared_ptr<void> stream_;
  std::optional<Communicator> communicator_;
  /// The lists that each side has announced, and whose rounds have not been launched.
  std::deque<std::vector<StagingQueue::Item>> our_lists_;
  std::deque<std::vector<StagingQueue::Item>> their_lists_;
  std::deque<Round> rounds_;
  bool launching_ = false;  ///< NCCL has yet to put the newest round's kernel on the CUDA stream.
  std::uint32_t credits_ = StagingQueue::kBuffers;  ///< How many more buffers the peer can receive.
  std::size_t ended_at_peer_ = 0;                   ///< How many of the oldest `rounds_` the peer has reported done.
  Instant last_progress_ = Clock::now();

  std::thread thread_;
};

}  // namespace crossdock::nccl
