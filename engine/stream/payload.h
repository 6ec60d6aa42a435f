#pragma once

#include <memory>
#include <string>

#include "engine/device/gpu.h"
#include "engine/device/staging.h"
#include "engine/memory/access_guard.h"
#include "engine/stream/read_buffer.h"

namespace crossdock {

/// The data of one message, on its way between user memory and a stream, in one direction. GPU memory goes through a
/// pinned chunk, or through a buffer if the stream has a side_channel. It lets go of the memory as soon as it can, and
/// when the guard closes, without waiting for the peer.
class Payload {
 public:
  /// Bytes that nobody wants: an incoming payload that is thrown away, or no payload at all.
  explicit Payload(std::uint64_t nbytes = 0) : nbytes_(nbytes), cut_(nbytes > 0) {}
  /// An empty pass cuts it at once.
  Payload(const BackendContext& context, Layout memory, Place place, AccessGuard::Ref pass);
  Payload(Payload&&) = default;
  Payload& operator=(Payload&&) = delete;  // it would drop the pass before the kernel has ended

  /// Whether it did not, or will not, move in full. `failure` says why, unless the guard closed.
  bool cut() const { return cut_; }
  const std::string& failure() const { return failure_; }
  /// Whether it is waiting for the GPU or for a chunk, which must be polled.
  bool waits_locally() const { return waits_locally_; }
  /// When it took its chunk; kNever if it has none.
  Instant chunk_taken() const { return chunk_ ? chunk_taken_ : kNever; }
  /// Moves from its chunk to ordinary memory. For one that is ready to be sent, or partly received.
  void give_chunk_back();

  /// Outgoing. Returns whether `wire` can be sent. `due`: its turn is near. `begun`: its message is partly sent, so
  /// it can't be cut any more.
  bool prepare(GpuSideChannel* side_channel, bool due, bool begun);
  /// Once it and all before it are ready: hands its buffer over, if it has one.
  void dispatch(GpuSideChannel* side_channel);
  const Layout& wire() const { return wire_; }

  /// Incoming. Returns whether all has been read.
  bool receive(ReadBuffer& input);
  /// After `receive`. Returns whether it is in place, or cut.
  bool land();

 private:
  void cut_short();
  void spill(const Layout& from);
  bool take_chunk(Staging::Way way);
  bool hold_buffer(GpuSideChannel::StagingBuffer buffer);
  Layout packed() const;
  bool run_kernel(const Layout& from, const Layout& to);

  const BackendContext* context_ = nullptr;
  Layout memory_;
  Place place_;
  Layout wire_;
  std::uint64_t nbytes_;
  std::uint64_t received_ = 0;
  bool cut_;
  bool waits_locally_ = false;
  Instant chunk_taken_;
  std::string failure_;
  std::unique_ptr<char[]> spilled_;
  // Destroyed in reverse: the kernel ends before its memory is let go.
  AccessGuard::Ref pass_;
  Staging::Chunk chunk_;
  GpuSideChannel::StagingBuffer staging_buffer_;
  std::unique_ptr<GpuWork> kernel_;
  std::uint64_t launched_ = 0;
};

}  // namespace crossdock
