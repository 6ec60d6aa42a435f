#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <span>

#include "engine/os/executor.h"

namespace crossdock {

/// Carries the GPU data of a stream's messages beside it, in the same order. It is polled, and used as its stream is.
class GpuSideChannel {
 public:
  /// GPU memory for one slice, which goes back when it is dropped.
  using StagingBuffer = std::shared_ptr<char>;

  virtual ~GpuSideChannel() = default;

  /// An empty one that kernels on `device` can reach. Null if none is free.
  virtual StagingBuffer take(int device) = 0;
  virtual void send(StagingBuffer buffer, std::uint64_t nbytes) = 0;
  /// The next that the peer sent, which must have that size. Null until it has come. -1 is no device.
  virtual StagingBuffer receive(std::uint64_t nbytes, int device) = 0;
};

/// Reliable, ordered bytes. One thread uses it at a time. It never blocks, and throws once it has ended.
class Stream {
 public:
  virtual ~Stream() = default;

  /// These return how many bytes moved, perhaps 0. They keep no pointer.
  virtual std::size_t send(std::span<const iovec> data) = 0;
  virtual std::size_t receive(std::span<const iovec> room) = 0;
  /// How to sleep until one of them can go on.
  virtual os::Next await(bool sending, bool receiving) = 0;
  /// If there is one, the stream carries only the heads of messages, and all data is on a GPU at both ends.
  virtual GpuSideChannel* side_channel() { return nullptr; }
};

}  // namespace crossdock
