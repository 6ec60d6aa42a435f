#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "crossdock/layout.h"
#include "engine/transport/backend.h"

namespace crossdock {

/// The receiving side of a stream. It reads ahead, so that a small message costs one call.
class ReadBuffer {
 public:
  explicit ReadBuffer(Stream& stream) : stream_(stream) {}

  /// Starts a turn: reading stops when the stream runs dry, or has given its share.
  void begin_turn();
  /// Frees the buffer if it is empty, so that a sleeping connection holds none.
  void rest();
  std::uint64_t received_in_turn() const { return received_; }
  std::size_t buffered() const { return end_ - begin_; }
  GpuSideChannel* side_channel() const { return stream_.side_channel(); }

  /// The next bytes, once they have all come. They stay until `consume`.
  std::optional<std::string_view> peek(std::size_t size);
  void consume(std::size_t size) { begin_ += size; }

  /// Puts bytes into host memory from `offset` on, as far as they have come. Returns the new offset.
  std::uint64_t fill(const Layout& target, std::uint64_t offset);
  /// Throws away up to `size` bytes, and returns how many.
  std::uint64_t skip(std::uint64_t size);

 private:
  bool refill();
  std::size_t receive(std::span<const iovec> room);

  Stream& stream_;
  std::unique_ptr<char[]> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::uint64_t received_ = 0;
  bool dry_ = false;
};

/// Whether copying through a buffer beats listing each run for the kernel.
inline bool has_tiny_runs(const Layout& layout) { return layout.runs() > 8 && layout.nbytes() / layout.runs() < 512; }

}  // namespace crossdock
