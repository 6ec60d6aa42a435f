#include "engine/stream/read_buffer.h"

#include <array>
#include <cstring>

#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"
#include "engine/wire/data_frames.h"

namespace crossdock {
namespace {

constexpr std::size_t kCapacity = sizeof(SliceRequest) + kMaxPatternBytes;
constexpr std::uint64_t kMaxBytesPerStep = 2 << 20;

}  // namespace

void ReadBuffer::begin_step() {
  received_ = 0;
  exhausted_ = false;
}

void ReadBuffer::release_if_empty() {
  if (buffered() > 0) return;
  buffer_.reset();
  begin_ = end_ = 0;
}

std::size_t ReadBuffer::receive(std::span<const iovec> buffers) {
  if (exhausted_) return 0;
  std::size_t capacity = 0;
  for (const iovec& part : buffers) capacity += part.iov_len;
  const std::size_t got = stream_.receive(buffers);
  received_ += got;
  exhausted_ = got < capacity || received_ >= kMaxBytesPerStep;
  return got;
}

bool ReadBuffer::refill() {
  if (exhausted_) return false;
  if (!buffer_) buffer_ = std::make_unique_for_overwrite<char[]>(kCapacity);
  std::memmove(buffer_.get(), buffer_.get() + begin_, buffered());
  end_ -= std::exchange(begin_, 0);
  const iovec buffers{buffer_.get() + end_, kCapacity - end_};
  const std::size_t got = receive({&buffers, 1});
  end_ += got;
  return got > 0;
}

std::optional<std::string_view> ReadBuffer::peek(std::size_t size) {
  while (buffered() < size) {
    if (!refill()) return {};
  }
  return std::string_view(buffer_.get() + begin_, size);
}

std::uint64_t ReadBuffer::fill(const Layout& target, std::uint64_t offset) {
  while (offset < target.nbytes()) {
    const std::uint64_t wanted = target.nbytes() - offset;
    if (buffered() > 0) {
      const std::uint64_t length = std::min<std::uint64_t>(buffered(), wanted);
      os::copy(Layout(Pattern::run(os::address_of(buffer_.get() + begin_), length)), target.slice(offset, length));
      begin_ += length;
      offset += length;
    } else if (has_tiny_runs(target)) {
      if (!refill()) break;
    } else {
      std::array<iovec, kRunsPerCall> buffers;
      const std::size_t count = exhausted_ ? 0 : os::list_runs(Cursor(target, offset), buffers);
      const std::size_t got = receive(std::span(buffers).first(count));
      if (got == 0) break;
      offset += got;
    }
  }
  return offset;
}

std::uint64_t ReadBuffer::skip(std::uint64_t size) {
  std::uint64_t skipped = 0;
  while (skipped < size && (buffered() > 0 || refill())) {
    const std::uint64_t length = std::min<std::uint64_t>(buffered(), size - skipped);
    begin_ += length;
    skipped += length;
  }
  return skipped;
}

}  // namespace crossdock
