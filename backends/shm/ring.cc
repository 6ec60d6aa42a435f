#include "backends/shm/ring.h"

#include <sys/epoll.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>

#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kCapacity = 1 << 20;
// Published this often, so that the reader copies while the writer does.
constexpr std::uint64_t kBatch = kCapacity / 4;
constexpr std::size_t kPartsAhead = 6;
// A ring that has been quiet for this long frees all but its start, which small messages use.
constexpr Duration kQuietBeforeTrim = 500ms;
constexpr std::uint64_t kKeptBytes = 8 << 10;

// The processor finds its own way through a long run, but not from one short run to the next.
void prefetch(const iovec& part) {
  for (std::size_t at = 0; at < std::min<std::size_t>(part.iov_len, 512); at += 64) {
    __builtin_prefetch(static_cast<const char*>(part.iov_base) + at, 0, 2);
  }
}

/// What one side writes and the other reads. Counts only grow. Its layout is part of the protocol's version.
struct Side {
  alignas(64) std::atomic<std::uint64_t> written;
  /// The count at which the ring last began again at its first byte. Changes only while the ring is empty.
  std::atomic<std::uint64_t> origin;
  alignas(64) std::atomic<std::uint64_t> read;
  alignas(64) std::atomic<std::uint32_t> asleep;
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
    mapping_.hide_from_children();
  }

  std::size_t send(std::span<const iovec> data) override {
    const std::uint64_t free = room();
    if (free == kCapacity) ours_.origin.store(origin_ = written_, std::memory_order_relaxed);
    const std::size_t sent =
        transfer(data, free, ours_.bytes.data(), origin_, written_, ours_.written,
                 [](char* ring, void* user, std::size_t length) { std::memcpy(ring, user, length); });
    if (sent > 0 && written_ - origin_ > kKeptBytes) trim_at_ = Clock::now() + kQuietBeforeTrim;
    return sent;
  }

  std::size_t receive(std::span<const iovec> space) override {
    // In this order: the origin is published by the count, and stays put while there is anything to read.
    const std::uint64_t available = waiting();
    const std::uint64_t origin = theirs_.origin.load(std::memory_order_relaxed);
    return transfer(space, available, theirs_.bytes.data(), origin, read_, ours_.read,
                    [](char* ring, void* user, std::size_t length) { std::memcpy(user, ring, length); });
  }

  os::Next await(bool sending, bool receiving) override {
    const auto can_go_on = [&] { return (sending && room() > 0) || (receiving && waiting() > 0); };
    if (can_go_on()) return os::Next::again();
    trim();
    std::array<char, 64> rings;
    const iovec space{rings.data(), rings.size()};
    os::receive(socket_, {&space, 1});
    // Say so before looking again: the peer publishes first, so one of us sees the other.
    ours_.asleep = 1;
    return can_go_on() ? os::Next::again() : os::Next{.fd = socket_.get(), .events = EPOLLIN, .until = trim_at_};
  }

 private:
  // The peer can write any number here, so it is checked like one from the wire.
  static std::uint64_t checked(std::uint64_t used) {
    if (used > kCapacity) throw Malformed("the ring's counters are damaged");
    return used;
  }
  std::uint64_t room() const { return kCapacity - checked(written_ - theirs_.read); }
  std::uint64_t waiting() const { return checked(theirs_.written - read_); }

  void trim() {
    if (trim_at_ == kNever || Clock::now() < trim_at_) return;
    if (room() < kCapacity) {
      trim_at_ = Clock::now() + kQuietBeforeTrim;
      return;
    }
    const std::uint64_t start = os::address_of(ours_.bytes.data()) - os::address_of(mapping_.data());
    mapping_.discard(start + kKeptBytes, kCapacity - kKeptBytes);
    trim_at_ = kNever;
  }

  template <class Copy>
  std::size_t transfer(std::span<const iovec> parts, std::uint64_t most, char* ring, std::uint64_t origin,
                       std::uint64_t& position, std::atomic<std::uint64_t>& published, const Copy& copy) {
    const std::uint64_t first = position;
    const std::uint64_t last = first + std::min(most, kBatch);
    for (std::size_t index = 0; index < parts.size() && position < last; ++index) {
      if (index + kPartsAhead < parts.size()) prefetch(parts[index + kPartsAhead]);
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

std::unique_ptr<Stream> dial_ring(const os::Address& address, const std::string& greeting) {
  const os::Fd file = os::make_shared_file("crossdock-ring", sizeof(Rings));
  os::Fd socket = address.dial();
  const iovec bytes{const_cast<char*>(greeting.data()), greeting.size()};
  if (os::send(socket, {&bytes, 1}, {&file, 1}) != greeting.size()) throw os::SystemError("greet the peer", EAGAIN);
  return std::make_unique<RingStream>(std::move(socket), file, true);
}

std::unique_ptr<Stream> accept_ring(os::Fd socket, const os::Fd& file) {
  return std::make_unique<RingStream>(std::move(socket), file, false);
}

}  // namespace crossdock
