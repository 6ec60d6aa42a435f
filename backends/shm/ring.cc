#include "backends/shm/ring.h"

#include <sys/epoll.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>

#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/stream/after_handshake.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kCapacity = 1 << 20;
// A side publishes its count after at most this many bytes, so that the reader and the writer copy in parallel.
constexpr std::uint64_t kBatchBytes = kCapacity / 4;
constexpr std::size_t kPrefetchDistance = 6;
// A ring that has been idle for this long frees its pages, except for the first few, which small messages use.
constexpr Duration kIdleBeforeTrim = 500ms;
constexpr std::uint64_t kKeptBytes = 8 << 10;

// The CPU's own prefetcher follows a long run, but can't predict the jump from one short run to the next.
void prefetch(const iovec& part) {
  for (std::size_t at = 0; at < std::min<std::size_t>(part.iov_len, 512); at += 64) {
    __builtin_prefetch(static_cast<const char*>(part.iov_base) + at, 0, 2);
  }
}

/// The ring and the counts that one side writes, and the other side reads. The counts are of bytes, and only grow.
/// Changing the layout changes the wire version.
struct Side {
  alignas(64) std::atomic<std::uint64_t> written;
  /// The value of `written` when the ring last restarted at its first byte. It changes only while the ring is empty.
  std::atomic<std::uint64_t> origin;
  alignas(64) std::atomic<std::uint64_t> read;    ///< From the other side's ring.
  alignas(64) std::atomic<std::uint32_t> asleep;  ///< The other side clears it, and sends a byte on the socket.
  alignas(4096) std::array<char, kCapacity> bytes;
};

static_assert(offsetof(Side, read) == 64 && offsetof(Side, asleep) == 128 && sizeof(Side) == 4096 + (1 << 20));

using Rings = std::array<Side, 2>;

class RingStream final : public Stream {
 public:
  RingStream(os::Fd socket, const os::Fd& file, bool dialler)
      : socket_(std::move(socket)),
        mapping_(file, sizeof(Rings), true),
        ours_((*reinterpret_cast<Rings*>(mapping_.data()))[dialler ? 0 : 1]),
        theirs_((*reinterpret_cast<Rings*>(mapping_.data()))[dialler ? 1 : 0]) {
    mapping_.exclude_from_fork();
  }

  std::size_t send(std::span<const iovec> data) override {
    const std::uint64_t free = free_bytes();
    // An empty ring restarts at its first byte, so that small messages keep to a few pages.
    if (free == kCapacity) ours_.origin.store(origin_ = written_, std::memory_order_relaxed);
    const std::size_t sent =
        copy_parts(data, free, ours_.bytes.data(), origin_, written_, ours_.written,
                   [](char* ring, void* user, std::size_t length) { std::memcpy(ring, user, length); });
    if (sent > 0 && written_ - origin_ > kKeptBytes) trim_at_ = Clock::now() + kIdleBeforeTrim;
    return sent;
  }

  std::size_t receive(std::span<const iovec> space) override {
    // Read the count before the origin. The count publishes the origin, which can't change while bytes are unread.
    const std::uint64_t available = unread_bytes();
    const std::uint64_t origin = theirs_.origin.load(std::memory_order_relaxed);
    return copy_parts(space, available, theirs_.bytes.data(), origin, read_, ours_.read,
                      [](char* ring, void* user, std::size_t length) { std::memcpy(user, ring, length); });
  }

  os::Next await(bool sending, bool receiving) override {
    const auto can_proceed = [&] { return (sending && free_bytes() > 0) || (receiving && unread_bytes() > 0); };
    if (can_proceed()) return os::Next::again();
    trim();
    // Discard old wake-ups. Reading the socket also throws if the peer has gone.
    std::array<char, 64> wake_ups;
    const iovec space{wake_ups.data(), wake_ups.size()};
    os::receive(socket_, {&space, 1});
    // Set the flag before checking the counts again. The peer does the reverse, so one side sees the other's store.
    ours_.asleep = 1;
    return can_proceed() ? os::Next::again() : os::Next{.fd = socket_.get(), .events = EPOLLIN, .until = trim_at_};
  }

 private:
  // The peer can store any number in its counts, so they are checked like numbers from the wire.
  static std::uint64_t checked(std::uint64_t used) {
    if (used > kCapacity) throw Malformed("the ring's counters are damaged");
    return used;
  }
  std::uint64_t free_bytes() const { return kCapacity - checked(written_ - theirs_.read); }
  std::uint64_t unread_bytes() const { return checked(theirs_.written - read_); }

  void trim() {
    if (trim_at_ == kNever || Clock::now() < trim_at_) return;
    if (free_bytes() < kCapacity) {
      trim_at_ = Clock::now() + kIdleBeforeTrim;
      return;
    }
    const std::uint64_t start = os::address_of(ours_.bytes.data()) - os::address_of(mapping_.data());
    mapping_.discard(start + kKeptBytes, kCapacity - kKeptBytes);
    trim_at_ = kNever;
  }

  /// Copies between `parts` and a ring, publishes the new position, and wakes the peer. Returns the bytes copied.
  template <class Copy>
  std::size_t copy_parts(std::span<const iovec> parts, std::uint64_t max_bytes, char* ring, std::uint64_t origin,
                         std::uint64_t& position, std::atomic<std::uint64_t>& published, const Copy& copy) {
    const std::uint64_t first = position;
    const std::uint64_t last = first + std::min(max_bytes, kBatchBytes);
    for (std::size_t index = 0; index < parts.size() && position < last; ++index) {
      if (index + kPrefetchDistance < parts.size()) prefetch(parts[index + kPrefetchDistance]);
      const iovec& part = parts[index];
      for (std::size_t done = 0; done < part.iov_len && position < last;) {
        const std::uint64_t at = (position - origin) % kCapacity;
        const std::size_t length = std::min({part.iov_len - done, last - position, kCapacity - at});
        copy(ring + at, static_cast<char*>(part.iov_base) + done, length);
        done += length;
        position += length;
      }
    }
    if (position == first) return 0;
    published = position;
    if (theirs_.asleep != 0 && theirs_.asleep.exchange(0) != 0)
      ::send(socket_.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    return position - first;
  }

  os::Fd socket_;
  os::Mapping mapping_;
  Side& ours_;
  Side& theirs_;
  std::uint64_t written_ = 0;
  std::uint64_t read_ = 0;
  std::uint64_t origin_ = 0;
  Instant trim_at_ = kNever;
};

}  // namespace

std::unique_ptr<Stream> dial_ring(const Greeting& greeting) {
  const auto file = std::make_shared<os::Fd>(os::make_shared_file("crossdock-ring", sizeof(Rings)));
  return std::make_unique<AfterHandshake>(greeting.dial_local(file->duplicate()), [file](os::Fd socket) {
    return std::make_unique<RingStream>(std::move(socket), *file, true);
  });
}

std::unique_ptr<Stream> accept_ring(os::Fd socket, const os::Fd& file) {
  return std::make_unique<RingStream>(std::move(socket), file, false);
}

}  // namespace crossdock
