#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "crossdock/layout.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// The receiving side of a stream. It reads ahead, so that a small message costs one call on the stream.
class ReadBuffer {
 public:
  explicit ReadBuffer(Stream& stream) : stream_(stream) {}

  /// Starts one step of the connection's task. Within a step, reading stops once the stream has no more bytes, or once
  /// it has given so many that other tasks should run.
  void begin_step();
  /// Frees the buffer if it is empty, so that a sleeping connection holds none.
  void release_if_empty();
  std::uint64_t received_in_step() const { return received_; }
  std::size_t buffered() const { return end_ - begin_; }
  GpuSideChannel* side_channel() const { return stream_.side_channel(); }

  /// Returns the next `size` bytes once they have all arrived. They stay in the buffer until `consume`.
  std::optional<std::string_view> peek(std::size_t size);
  void consume(std::size_t size) { begin_ += size; }

  /// Stores the bytes that have arrived in host memory, from `offset` on. Returns the new offset.
  std::uint64_t fill(const Layout& target, std::uint64_t offset);
  /// Discards up to `size` bytes, and returns how many.
  std::uint64_t skip(std::uint64_t size);

 private:
  bool refill();
  std::size_t receive(std::span<const iovec> buffers);

  Stream& stream_;
  std::unique_ptr<char[]> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::uint64_t received_ = 0;
  bool exhausted_ = false;  ///< The stream is not read again in this step.
};

/// Whether copying through a buffer is faster than giving the stream a list of every run.
inline bool has_tiny_runs(const Layout& layout) { return layout.runs() > 8 && layout.nbytes() / layout.runs() < 512; }

}  // namespace crossdock
