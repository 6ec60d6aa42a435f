#pragma once

// The byte streams that a StreamBackend supplies, and on which engine/stream runs its requests and replies.

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "engine/os/executor.h"

namespace crossdock {

/// Carries the GPU data of a stream's messages beside the stream, in the same order. Only the thread that is using the
/// stream calls it. No call blocks, so the caller polls.
class GpuSideChannel {
 public:
  /// GPU memory for one slice. Dropping the last copy returns the memory to the side channel.
  using StagingBuffer = std::shared_ptr<char>;

  virtual ~GpuSideChannel() = default;

  /// Returns an empty buffer that kernels on `device` can reach, or null if none is free.
  virtual StagingBuffer take(int device) = 0;
  virtual void send(StagingBuffer buffer, std::uint64_t nbytes) = 0;
  /// Returns the peer's next buffer, or null until it has arrived. Throws unless the buffer holds `nbytes`. A `device`
  /// of -1 means that no kernel will read the buffer.
  virtual StagingBuffer receive(std::uint64_t nbytes, int device) = 0;
};

/// Reliable, ordered bytes. One thread uses a stream at a time. No call blocks, and every call throws once the stream
/// has ended.
class Stream {
 public:
  virtual ~Stream() = default;

  /// These two return how many bytes have moved, which may be 0. They keep no pointer to the caller's memory.
  virtual std::size_t send(std::span<const iovec> data) = 0;
  virtual std::size_t receive(std::span<const iovec> buffers) = 0;
  /// Sends on what `send` has taken and still holds, as `await` does too. Returns how many bytes it holds after that.
  virtual std::size_t flush() { return 0; }
  /// Returns what the caller should wait for until it can send or receive more.
  virtual os::Next await(bool sending, bool receiving) = 0;
  /// A stream with a side channel carries only the headers of messages, and all data must be on a GPU at both ends.
  virtual GpuSideChannel* side_channel() { return nullptr; }
};

/// A stream over a fabric, such as RDMA or UCX, whose two ends must exchange addresses before any byte moves.
/// engine/stream/fabric_setup.h does that over a socket. `await` must not set a deadline.
class FabricStream : public Stream {
 public:
  /// What the other end passes to `connect`.
  virtual std::string address() = 0;
  /// Called once, before the methods of Stream. It may block.
  virtual void connect(std::string_view address) = 0;
};

}  // namespace crossdock
