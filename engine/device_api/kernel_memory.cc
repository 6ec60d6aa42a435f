#include "engine/device_api/kernel_memory.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <span>
#include <thread>

#include "engine/device/gpu.h"
#include "engine/os/clock.h"
#include "engine/os/system.h"

namespace crossdock::device_api {
namespace {

using protocol::PeerEntry;
using protocol::State;

// The proxy empties the ring into queues of its own, so the ring only has to absorb a burst.
constexpr u64 kLargestRing = 4096;
// A kernel adds the timeout to its clock, and the sum must not wrap.
constexpr Duration kLongestTimeout{std::int64_t{1} << 61};
constexpr Duration kPauseForCopy = 20us;
constexpr std::size_t kHeaderBytes = offsetof(State, peers);

Place host_place_for(Place kernels) { return {kernels.on_gpu() ? MemoryKind::pinned : MemoryKind::host}; }

std::size_t offset_of_peer(std::uint32_t index) { return kHeaderBytes + index * sizeof(PeerEntry); }

}  // namespace

KernelMemory::KernelMemory(Endpoint& endpoint, const Region& buffer, const DeviceChannelOptions& options)
    : source_(buffer.memory()),
      place_(source_.place.on_gpu() ? source_.place : Place{}),
      capacity_(std::min(std::bit_floor(u64{options.queue_depth}), kLargestRing)),
      state_(endpoint, sizeof(State), place_),
      mapped_signals_(endpoint, options.signals * sizeof(u64), place_),
      counted_signals_(endpoint, options.signals * sizeof(u64), host_place_for(place_)),
      host_(endpoint, sizeof(protocol::HostWords) + capacity_ * device::CommandQueue::kCommandWords * sizeof(u64),
            host_place_for(place_)),
      scratch_(endpoint, kHeaderBytes, host_place_for(place_)) {
  if (place_.on_gpu()) waiting_kernels_.emplace();
  const auto state = std::make_unique<State>();
  state->source = static_cast<const char*>(source_.data);
  state->source_bytes = source_.nbytes;
  state->timeout = static_cast<u64>(std::min(options.timeout.value_or(endpoint.timeout()), kLongestTimeout).count());
  state->signal_count = options.signals;
  state->mapped_signals = static_cast<const u64*>(mapped_signals_.memory.data);
  state->counted_signals = static_cast<const u64*>(counted_signals_.memory.data);
  state->host = &host_words();
  state->queue = queue();
  write(0, state.get(), kHeaderBytes);
}

device::CommandQueue KernelMemory::queue() const {
  return {.words = reinterpret_cast<u64*>(&host_words() + 1),
          .taken = &host_words().taken,
          .producers = reinterpret_cast<device::CommandQueue::Producers*>(word_at(offsetof(State, producers))),
          .capacity = capacity_};
}

void KernelMemory::write_peer(std::uint32_t index, const PeerEntry& entry) {
  static_assert(sizeof entry <= kHeaderBytes);
  write(offset_of_peer(index), &entry, sizeof entry);
}

void KernelMemory::set_peer_count(std::uint32_t count) { write_word(offsetof(State, peer_count), count); }

void KernelMemory::mark_failed() { write_word(offsetof(State, failed), 1); }

void KernelMemory::close_peer(std::uint32_t index) {
  write_word(offset_of_peer(index) + offsetof(PeerEntry, closed), 1);
}

bool KernelMemory::has_puts_inside(std::uint32_t index) {
  return read_word(offset_of_peer(index) + offsetof(PeerEntry, inside)) != 0;
}

u64* KernelMemory::word_at(std::size_t offset) const {
  return os::pointer<u64>(os::address_of(state_.memory.data) + offset);
}

void KernelMemory::write(std::size_t offset, const void* value, std::size_t nbytes) {
  const std::scoped_lock lock(scratch_mutex_);
  std::memcpy(scratch_.memory.data, value, nbytes);
  if (place_.on_gpu()) return copy_on_gpu(scratch_.memory.data, word_at(offset), nbytes);
  u64* to = word_at(offset);
  for (const u64 word : std::span(static_cast<const u64*>(scratch_.memory.data), nbytes / sizeof(u64))) {
    std::atomic_ref(*to++).store(word);
  }
}

u64 KernelMemory::read_word(std::size_t offset) {
  if (!place_.on_gpu()) return std::atomic_ref(*word_at(offset)).load();
  const std::scoped_lock lock(scratch_mutex_);
  copy_on_gpu(word_at(offset), scratch_.memory.data, sizeof(u64));
  return *static_cast<const u64*>(scratch_.memory.data);
}

void KernelMemory::copy_on_gpu(const void* from, const void* to, std::size_t nbytes) const {
  const Layout source(Pattern::run(os::address_of(from), nbytes));
  const Layout target(Pattern::run(os::address_of(to), nbytes));
  for (std::unique_ptr<GpuWork> work; !work || !work->done(); std::this_thread::sleep_for(kPauseForCopy)) {
    if (!work) work = gpu().copy_by_driver(place_.device, source, target);
  }
}

}  // namespace crossdock::device_api
