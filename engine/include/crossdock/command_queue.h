#pragma once

// For the engine. The queue by which kernels command a proxy thread, and the waits that go with it.
//
// The functions compile for a GPU under nvcc, and for the CPU under any compiler, so one protocol serves both.

#include <cstdint>

#ifdef __CUDACC__
#include <cuda/atomic>
#define CROSSDOCK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CROSSDOCK_HOST_DEVICE inline
#endif

#include <time.h>  // NOLINT(modernize-deprecated-headers): clock_gettime is not in <ctime>.

namespace crossdock::device {

/// The type that CUDA's 64-bit atomics take. On Linux, std::uint64_t is a different type.
using u64 = unsigned long long;

/// Nanoseconds on a clock of the caller's device. Deadlines are on this clock.
CROSSDOCK_HOST_DEVICE u64 now() {
#ifdef __CUDA_ARCH__
  u64 time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<u64>(time.tv_sec) * 1'000'000'000 + static_cast<u64>(time.tv_nsec);
#endif
}

// These four work on words that other devices and processes use too.
#ifdef __CUDA_ARCH__
using SystemWord = cuda::atomic_ref<u64, cuda::thread_scope_system>;
CROSSDOCK_HOST_DEVICE u64 load_acquire(const u64* word) {
  return SystemWord(*const_cast<u64*>(word)).load(cuda::memory_order_acquire);
}
CROSSDOCK_HOST_DEVICE u64 load_relaxed(const u64* word) {
  return SystemWord(*const_cast<u64*>(word)).load(cuda::memory_order_relaxed);
}
CROSSDOCK_HOST_DEVICE void store_relaxed(u64* word, u64 value) {
  SystemWord(*word).store(value, cuda::memory_order_relaxed);
}
/// Orders what the thread has stored, or has seen through a barrier, before what it stores next.
CROSSDOCK_HOST_DEVICE void release_fence() {
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
}
#else
// ThreadSanitizer doesn't understand fences, so on the CPU every load acquires and every store releases.
CROSSDOCK_HOST_DEVICE u64 load_acquire(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
CROSSDOCK_HOST_DEVICE u64 load_relaxed(const u64* word) { return load_acquire(word); }
// NOLINTNEXTLINE(readability-non-const-parameter)
CROSSDOCK_HOST_DEVICE void store_relaxed(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
CROSSDOCK_HOST_DEVICE void release_fence() {}
#endif

/// Spins until the word is at least `value`, and returns true. Returns false once `now()` has passed the deadline.
CROSSDOCK_HOST_DEVICE bool wait(const u64* word, u64 value, u64 deadline) {
  while (load_acquire(word) < value) {
    if (now() > deadline) return load_acquire(word) >= value;
  }
  return true;
}

/// One contiguous write. The queue's proxy decides which memory the offsets are in.
struct Command {
  static constexpr int kOffsetBits = 47;

  std::uint16_t peer = 0;
  u64 target_offset = 0;
  u64 source_offset = 0;
  u64 nbytes = 0;
  std::uint16_t signal = 0;  ///< An index into the peer's signals.
  u64 add = 0;               ///< What the signal rises by once the bytes are visible at the peer.
};

/// A ring that any number of threads fill, and one proxy thread empties. All of its memory starts as zeros.
///
/// A command is four words. The top bit of each word flips from one lap of the ring to the next, so the proxy can tell
/// a whole command with no flag behind it, and a command costs a kernel only one fence.
struct CommandQueue {
  static constexpr int kCommandWords = 4;
  static constexpr u64 kLapBit = u64{1} << 63;

  /// In the memory of the threads that fill the ring.
  struct Producers {
    u64 reserved;    ///< How many commands have been given a place.
    u64 seen_taken;  ///< A recent value of `taken`, since reading that from a GPU is slow.
  };

  // These two are in host memory, which is pinned if kernels fill the ring.
  u64* words;
  u64* taken;  ///< How many commands the proxy has read.
  Producers* producers;
  u64 capacity;  ///< In commands. It is a power of two.

  CROSSDOCK_HOST_DEVICE u64* place_of(u64 number) const { return words + (number & (capacity - 1)) * kCommandWords; }
  CROSSDOCK_HOST_DEVICE u64 lap_bit_of(u64 number) const { return (number & capacity) == 0 ? kLapBit : 0; }
};

/// Queues a command. The proxy sees all that the thread has stored before, or has seen through a barrier.
///
/// Returns false if the ring is still full at the deadline. The proxy then never gets past this command's place.
CROSSDOCK_HOST_DEVICE bool push(const CommandQueue& queue, const Command& command, u64 deadline) {
  CommandQueue::Producers& producers = *queue.producers;
  const u64 seen_taken = load_relaxed(&producers.seen_taken);
#ifdef __CUDA_ARCH__
  const u64 number = atomicAdd(&producers.reserved, 1);
#else
  const u64 number = __atomic_fetch_add(&producers.reserved, 1, __ATOMIC_RELAXED);
#endif
  if (number >= seen_taken + queue.capacity) {
    if (!wait(queue.taken, number + 1 - queue.capacity, deadline)) return false;
    store_relaxed(&producers.seen_taken, load_relaxed(queue.taken));
  }
  constexpr int kShift = Command::kOffsetBits;
  const u64 lap = queue.lap_bit_of(number);
  u64* place = queue.place_of(number);
  release_fence();
  store_relaxed(place, lap | u64{command.peer} << kShift | command.source_offset);
  store_relaxed(place + 1, lap | u64{command.signal} << kShift | command.target_offset);
  store_relaxed(place + 2, lap | command.nbytes);
  store_relaxed(place + 3, lap | command.add);
  return true;
}

/// For the proxy. Takes the next command, if all of it is there. Its fields may hold anything, so check them.
inline bool pop(const CommandQueue& queue, Command& command) {
  const u64 number = load_relaxed(queue.taken);
  u64 words[CommandQueue::kCommandWords];
  for (int index = 0; index < CommandQueue::kCommandWords; ++index) {
    const u64 word = load_acquire(queue.place_of(number) + index);
    if ((word & CommandQueue::kLapBit) != queue.lap_bit_of(number)) return false;
    words[index] = word & ~CommandQueue::kLapBit;
  }
  constexpr int kShift = Command::kOffsetBits;
  constexpr u64 kMask = (u64{1} << kShift) - 1;
  command = {.peer = static_cast<std::uint16_t>(words[0] >> kShift),
             .target_offset = words[1] & kMask,
             .source_offset = words[0] & kMask,
             .nbytes = words[2],
             .signal = static_cast<std::uint16_t>(words[1] >> kShift),
             .add = words[3]};
  store_relaxed(queue.taken, number + 1);
  return true;
}

}  // namespace crossdock::device
