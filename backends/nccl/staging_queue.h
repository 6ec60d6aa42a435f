#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "crossdock/error.h"
#include "engine/os/clock.h"
#include "engine/os/fd.h"
#include "engine/transport/stream.h"

namespace crossdock::nccl {

/// The GPU staging buffers of one communicator, and the queues in which they move between the communicator's thread and
/// the connections to that peer. Closing the queue ends the communicator. Thread-safe.
class StagingQueue : public std::enable_shared_from_this<StagingQueue> {
 public:
  /// How many buffers there are for each direction.
  static constexpr std::uint32_t kBuffers = 16;

  /// What the peer is told about a buffer before it is sent.
  struct BufferInfo {
    std::uint64_t connection_id = 0;
    std::uint64_t nbytes = 0;
  };
  struct Item {
    BufferInfo info;
    GpuSideChannel::StagingBuffer buffer;
  };

  StagingQueue();

  /// How much GPU memory `set_memory` must be given.
  static std::uint64_t bytes_needed();

  /// Only the first reason is kept.
  void close(const Error& why);
  bool closed();
  /// Throws the reason for which the queue was closed, if it was.
  void require_not_closed();

  // Connections call these.
  /// Whether the communicator has connected. Throws once the queue has been closed.
  bool ready();
  /// The buffers that arrive for the connection are kept only while the result lives.
  std::unique_ptr<GpuSideChannel> open_side_channel(std::uint64_t connection_id);
  /// Has `close_if_idle_since` shut the socket down. The socket must stay open until `forget_socket`.
  void watch_socket(const os::Fd& socket);
  void forget_socket(const os::Fd& socket);

  // CommunicatorLimit calls these.
  Instant last_used();
  /// Closes the queue if it is ready, all its buffers are free, and it has not been used after `instant`. Returns
  /// whether it did.
  bool close_if_idle_since(Instant instant);

  // The communicator's thread calls these.
  /// An eventfd that is readable when a buffer is to be sent, an incoming buffer has been freed, or the queue is
  /// closed.
  int wake_fd() const { return wake_fd_.get(); }
  /// The last reference to the memory may be dropped on any thread, so its deleter must not block.
  void set_memory(int device, std::shared_ptr<void> memory);
  void mark_ready();
  /// Returns a buffer to receive into. Throws if the peer has sent more than its credits allow.
  GpuSideChannel::StagingBuffer reserve();
  /// Hands a received buffer to its connection, or frees it if the connection has ended.
  void deliver(Item item);
  std::vector<Item> take_outgoing(std::size_t max_items);
  /// Returns how many incoming buffers have been freed since the last call.
  std::uint32_t take_freed();

 private:
  class SideChannel;
  enum Direction : std::uint8_t { out, in };

  /// Returns null if no buffer is free. The caller holds the lock.
  GpuSideChannel::StagingBuffer take(Direction direction);
  /// Lets kernels on `device` reach the buffers. The caller holds no lock, because this may call the GPU driver.
  void allow_access(int device);
  void wake_thread() const;

  os::Fd wake_fd_;
  /// The mutex is recursive because dropping a buffer takes it, and buffers are sometimes dropped under it.
  std::recursive_mutex mutex_;
  bool ready_ = false;
  std::optional<Error> failure_;
  int device_ = -1;
  std::set<int> allowed_devices_;
  std::shared_ptr<void> memory_;
  std::array<std::vector<char*>, 2> free_;  ///< Indexed by Direction.
  std::uint32_t freed_ = 0;
  Instant last_used_ = Clock::now();
  std::set<int> sockets_;
  std::deque<Item> outgoing_;
  std::map<std::uint64_t, std::deque<Item>> incoming_;  ///< By connection id.
};

}  // namespace crossdock::nccl
