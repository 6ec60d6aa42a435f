#pragma once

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

/// Where the connections of two endpoints leave parcels for their communicator, and find those that it has brought.
/// Thread-safe.
class StagingQueue : public std::enable_shared_from_this<StagingQueue> {
 public:
  /// Parcels for each direction.
  static constexpr std::uint32_t kBuffers = 16;

  /// What the peer is told of a buffer.
  struct Label {
    std::uint64_t connection = 0;
    std::uint64_t nbytes = 0;
  };
  struct Item {
    Label label;
    GpuSideChannel::StagingBuffer buffer;
  };

  StagingQueue();

  // For connections. Those that need the communicator throw once it has failed.
  bool ready();
  /// Whether it has failed.
  bool closed();
  /// The connection's parcels are kept for as long as the result lives.
  std::unique_ptr<GpuSideChannel> open_side_channel(std::uint64_t connection);
  /// A connection's socket, which must stay open until it is forgotten. `close_if_idle_since` shuts it down.
  void watch_socket(const os::Fd& socket);
  void forget_socket(const os::Fd& socket);

  // For the limit on communicators.
  Instant last_used();
  /// Closes it if it works, has no buffer out, and has not been used after that instant. Returns whether it did.
  bool close_if_idle_since(Instant instant);

  // For the communicator's thread.
  /// Readable when there is something to send, or to give room back for, or when it has been closed.
  int doorbell() const { return doorbell_.get(); }
  void stock(int device, std::shared_ptr<void> memory);
  void open();
  void close(const Error& why);
  /// Throws why it was closed.
  void require_not_closed();
  /// Room for a buffer that is about to come. Throws if the peer has sent more than it was given room for.
  GpuSideChannel::StagingBuffer reserve();
  void deliver(Item item);
  std::vector<Item> take_outgoing(std::size_t most);
  /// How many incoming parcels have been freed since the last call.
  std::uint32_t take_freed();

  static std::uint64_t bytes_needed();

 private:
  class SideChannel;
  enum Way : std::uint8_t { out, in };

  GpuSideChannel::StagingBuffer take(Way way);
  void lend_to(int device);
  void ring() const;

  os::Fd doorbell_;
  std::recursive_mutex mutex_;  ///< Dropping a buffer takes it.
  bool ready_ = false;
  std::optional<Error> failure_;
  int device_ = -1;
  std::vector<int> other_devices_;
  std::shared_ptr<void> memory_;
  std::array<std::vector<char*>, 2> free_;
  std::uint32_t freed_ = 0;
  Instant last_used_ = Clock::now();
  std::set<int> sockets_;
  std::deque<Item> outgoing_;
  std::map<std::uint64_t, std::deque<Item>> incoming_;
};

}  // namespace crossdock::nccl
