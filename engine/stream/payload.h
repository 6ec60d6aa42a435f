#pragma once

#include <memory>
#include <string>

#include "crossdock/memory.h"
#include "engine/device/gpu.h"
#include "engine/device/staging.h"
#include "engine/memory/access_guard.h"
#include "engine/stream/read_buffer.h"
#include "engine/transport/context.h"

namespace crossdock {

/// The data of one message, on its way from user memory to a stream, or from a stream to user memory.
///
/// Host memory is sent and received in place. A kernel copies GPU memory through a pinned chunk, or through a staging
/// buffer if the stream has a side channel. A payload leaves the memory's guard as soon as it can. It also leaves when
/// the guard closes, so that a revoke or a cancel never waits for the peer. Its methods are called with no lock held.
class Payload {
 public:
  /// Makes an empty payload, or one that discards `nbytes` of input.
  explicit Payload(std::uint64_t nbytes = 0) : nbytes_(nbytes), aborted_(nbytes > 0) {}
  /// If `access` is empty, the payload is aborted from the start.
  Payload(const BackendContext& context, Layout memory, Place place, AccessGuard::Ref access);
  Payload(Payload&&) = default;
  /// Assignment would leave the guard before the kernel has ended.
  Payload& operator=(Payload&&) = delete;

  /// Whether the data will not move in full. `failure` gives the reason, and is empty if the guard has closed.
  bool aborted() const { return aborted_; }
  const std::string& failure() const { return failure_; }
  /// Whether the payload waits for a kernel, a chunk or a staging buffer. None of those wakes the connection.
  bool needs_polling() const { return needs_polling_; }
  /// Returns kNever if the payload has no chunk.
  Instant chunk_taken_at() const { return chunk_ ? chunk_taken_at_ : kNever; }
  /// Moves the data from the chunk to the heap. The payload must be ready to send, or partly received.
  void release_chunk();

  /// Packs an outgoing payload, and returns whether `wire` can be sent. Packing starts only once the message is
  /// `near_front` of its queue. A message that is `partly_sent` must be finished, so it is copied rather than aborted.
  bool prepare(GpuSideChannel* side_channel, bool near_front, bool partly_sent);
  /// Sends the staging buffer, if there is one. This payload and all before it must be ready, to keep the order.
  void send_on_side_channel(GpuSideChannel* side_channel);
  /// The host memory that the stream sends or fills.
  const Layout& wire() const { return wire_; }

  /// Reads an incoming payload, and returns whether all of it has been read.
  bool receive(ReadBuffer& input);
  /// Called after `receive`. Returns whether the data is in user memory, or the payload has been aborted.
  bool unpack();

 private:
  void mark_aborted();
  /// Copies the data to the heap, and points `wire_` at the copy.
  void spill(const Layout& from);
  bool take_chunk(Staging::Direction direction);
  bool hold_buffer(GpuSideChannel::StagingBuffer buffer);
  /// The contiguous copy of GPU data: the staging buffer, or else the chunk.
  Layout packed() const;
  /// Launches or polls the copy. Returns whether the GPU has finished with the payload.
  bool run_kernel(const Layout& from, const Layout& to);

  const BackendContext* context_ = nullptr;
  Layout memory_;
  Place place_;
  Layout wire_;
  std::uint64_t nbytes_;
  std::uint64_t received_ = 0;
  bool aborted_;
  bool needs_polling_ = false;
  Instant chunk_taken_at_;
  std::string failure_;
  std::unique_ptr<char[]> spilled_;
  // Members are destroyed in reverse order, so the kernel ends before the memory that it uses is released.
  AccessGuard::Ref access_;
  Staging::Chunk chunk_;
  GpuSideChannel::StagingBuffer staging_buffer_;
  std::unique_ptr<GpuWork> kernel_;
  std::uint64_t launched_ = 0;  ///< Bytes that kernels have been launched for.
};

}  // namespace crossdock
