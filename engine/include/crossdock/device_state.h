#pragma once

// For the engine. The memory that kernels share with the host side of a DeviceChannel. Every field is a 64-bit word,
// so that Triton's kernels can use the same memory.

#include "crossdock/command_queue.h"

namespace crossdock::device::protocol {

inline constexpr u64 kMaxPeers = 4096;
inline constexpr u64 kMaxAdd = 65535;

/// Why a kernel's call has failed. The comments give the meaning of the report's two numbers.
enum class Refusal : std::uint8_t {
  none,
  bad_peer,         ///< How many peers there are.
  bad_source,       ///< The offset and the length.
  bad_target,       ///< The offset and the length.
  bad_peer_signal,  ///< The signal, and what was to be added.
  bad_own_signal,   ///< How many signals there are.
  peer_gone,
  queue_full,
  wait_timeout,  ///< The value that was wanted, and the last one that was seen.
  flush_timeout,
};

/// The first call that has failed.
struct Report {
  u64 refusal;  ///< It is stored last.
  u64 subject;  ///< The peer, or for a wait the signal.
  u64 first;
  u64 second;
};

/// In host memory, which is pinned if the kernels run on a GPU. The ring's words follow it.
struct HostWords {
  alignas(64) u64 taken;
  u64 completed;             ///< All commands with lower numbers have succeeded.
  alignas(64) u64 stopping;  ///< A kernel sets this before any call returns false, and no signal is sent afterwards.
  Report report;
};

/// Only `closed` and `inside` change once the peer has been added.
///
/// The two words let the host end a loan while kernels run. A put raises `inside` and then reads `closed`. The host
/// sets `closed` and then reads `inside`. So at least one of them sees the other.
struct PeerEntry {
  char* memory;  ///< Null unless the peer's memory is mapped.
  u64* signals;  ///< Null unless the peer's signals are mapped too, and atomics on them are native.
  u64 nbytes;
  u64 signal_count;
  u64 closed;
  u64 inside;  ///< How many puts may be storing through the two pointers.
};

/// In the memory of the device that runs the kernels.
struct State {
  u64 failed;  ///< Once it is set, a call touches nothing but this word.
  u64 peer_count;
  const char* source;
  u64 source_bytes;
  u64 timeout;  ///< In nanoseconds.
  u64 signal_count;
  /// A signal is the sum of two words, because the atomics of a GPU and those of a CPU are not atomic with each other.
  const u64* mapped_signals;   ///< Peers' kernels add to these.
  const u64* counted_signals;  ///< The counters of the channel, in host memory.
  HostWords* host;
  CommandQueue queue;
  CommandQueue::Producers producers;
  PeerEntry peers[kMaxPeers];
};

}  // namespace crossdock::device::protocol
