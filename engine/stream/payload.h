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
///
/// A compressed frame lies on the heap, or for GPU memory in the chunk. It is decoded only once all of it has arrived.
class Payload {
 public:
  /// Makes an empty payload, or one that discards `nbytes` of input.
  explicit Payload(std::uint64_t nbytes = 0) : nbytes_(nbytes), aborted_(nbytes > 0) {}
  /// If `access` is empty, the payload is aborted from the start.
  Payload(const BackendContext& context, Layout memory, Place place, AccessGuard::Ref access);
  Payload(Payload&&) = default;
  /// Assignment would leave the guard before the kernel has ended.
  Payload& operator=(Payload&&) = delete;

  /// Has an outgoing payload go as a compressed frame, if that takes at most `max_bytes`. Called before `prepare`.
  void allow_frame(std::uint64_t max_bytes) { max_frame_bytes_ = max_bytes; }
  /// Says that an incoming payload is a compressed frame, which is shorter than the data. Called before `receive`.
  void expect_frame(std::uint64_t nbytes);
  /// The length of the frame, or 0 if the data goes as it is. An outgoing payload knows it once it is prepared.
  std::uint64_t frame_bytes() const { return frame_bytes_; }

  /// Whether the data will not move in full. Unless the frame was damaged or the guard has closed, `failure` says why.
  bool aborted() const { return aborted_; }
  bool damaged() const { return damaged_; }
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
  /// What is to run on the GPU.
  enum class Kernel : std::uint8_t { copy, compress, decompress };

  std::uint64_t wire_bytes() const { return frame_bytes_ > 0 ? frame_bytes_ : nbytes_; }
  void mark_aborted();
  void mark_damaged();
  /// Allocates `spilled_`, and returns it as a layout.
  Layout allocate(std::uint64_t nbytes);
  bool prepare_on_gpu(bool near_front);
  void compress_on_host();
  /// Puts data that was received on the heap into a chunk. Returns false if none is free.
  bool move_to_chunk();
  /// Checks the index of the frame in the chunk. If no kernel can take the frame, this decodes it in place.
  void check_frame_for_gpu();
  /// Copies the data to the heap, and points `wire_` at the copy.
  void spill(const Layout& from);
  bool take_chunk(Staging::Direction direction);
  bool hold_buffer(GpuSideChannel::StagingBuffer buffer);
  /// The contiguous copy of GPU data: the staging buffer, or else the chunk.
  Layout packed() const;
  /// Launches or polls the kernels. Returns whether they have ended, or the payload has been aborted.
  bool run_kernel(Kernel kind, const Layout& from, const Layout& to);

  const BackendContext* context_ = nullptr;
  Layout memory_;
  Place place_;
  Layout wire_;
  std::uint64_t nbytes_;
  std::uint64_t received_ = 0;
  std::uint64_t max_frame_bytes_ = 0;  ///< Not 0 while compressing is still to be tried.
  std::uint64_t frame_bytes_ = 0;
  bool aborted_;
  bool damaged_ = false;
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
