#pragma once

// For the engine. What the calls of device.h do. python/crossdock/device/_triton_protocol.py takes the same steps.

#include <sched.h>

#include <cstring>

#include "crossdock/device_state.h"

// Starts a function for any group. The pragma lets a group have methods for only the GPU, or for only the CPU.
#ifdef __CUDACC__
#define CROSSDOCK_FOR_GROUP                               \
  _Pragma("nv_exec_check_disable") template <class Group> \
  CROSSDOCK_HOST_DEVICE
#else
#define CROSSDOCK_FOR_GROUP \
  template <class Group>    \
  CROSSDOCK_HOST_DEVICE
#endif

namespace crossdock::device::protocol {

#ifdef __CUDA_ARCH__
CROSSDOCK_HOST_DEVICE void add_to(u64* word, u64 value) {
  SystemWord(*word).fetch_add(value, cuda::memory_order_relaxed);
}
CROSSDOCK_HOST_DEVICE bool is_first_to_set(u64* word) { return atomicExch(word, 1) == 0; }
/// Raises `inside`, and then reads `closed`. The host's copies meet kernels in this GPU's cache, so the fence need not
/// reach further.
CROSSDOCK_HOST_DEVICE bool enter(PeerEntry& peer) {
  add_to(&peer.inside, 1);
  __threadfence();
  return load_relaxed(&peer.closed) == 0;
}
CROSSDOCK_HOST_DEVICE void pause() {}

/// Both addresses are aligned for a Word. Each thread has several loads in flight, to hide their latency.
template <class Word>
__device__ __forceinline__ u64 copy_words(char* to, const char* from, u64 nbytes, unsigned rank, unsigned size) {
  constexpr unsigned kLoads = 4;
  const u64 words = nbytes / sizeof(Word);
  for (u64 first = rank; first < words; first += u64{size} * kLoads) {
    Word loaded[kLoads];
#pragma unroll
    for (unsigned step = 0; step < kLoads; ++step) {
      if (first + step * size < words) loaded[step] = reinterpret_cast<const Word*>(from)[first + step * size];
    }
#pragma unroll
    for (unsigned step = 0; step < kLoads; ++step) {
      if (first + step * size < words) reinterpret_cast<Word*>(to)[first + step * size] = loaded[step];
    }
  }
  return words * sizeof(Word);
}

CROSSDOCK_HOST_DEVICE void copy_share(char* to, const char* from, u64 nbytes, unsigned rank, unsigned size) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from);
  u64 done = 0;
  if (bits % sizeof(uint4) == 0) {
    done = copy_words<uint4>(to, from, nbytes, rank, size);
  } else if (bits % sizeof(unsigned) == 0) {
    done = copy_words<unsigned>(to, from, nbytes, rank, size);
  }
  copy_words<char>(to + done, from + done, nbytes - done, rank, size);
}
#else
// NOLINTBEGIN(readability-non-const-parameter)
CROSSDOCK_HOST_DEVICE void add_to(u64* word, u64 value) { __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST); }
CROSSDOCK_HOST_DEVICE bool is_first_to_set(u64* word) { return __atomic_exchange_n(word, 1, __ATOMIC_SEQ_CST) == 0; }
// NOLINTEND(readability-non-const-parameter)
CROSSDOCK_HOST_DEVICE bool enter(PeerEntry& peer) {
  add_to(&peer.inside, 1);
  return __atomic_load_n(&peer.closed, __ATOMIC_SEQ_CST) == 0;
}
CROSSDOCK_HOST_DEVICE void pause() { sched_yield(); }

CROSSDOCK_HOST_DEVICE void copy_share(char* to, const char* from, u64 nbytes, unsigned rank, unsigned size) {
  const u64 share = nbytes / size;
  const u64 start = share * rank;
  std::memcpy(to + start, from + start, rank + 1 == size ? nbytes - start : share);
}
#endif

CROSSDOCK_HOST_DEVICE void leave(PeerEntry& peer) {
  release_fence();
  add_to(&peer.inside, ~u64{0});
}

CROSSDOCK_HOST_DEVICE bool has_failed(const State& state) { return load_relaxed(&state.failed) != 0; }

/// Fails the channel, and returns false.
CROSSDOCK_HOST_DEVICE bool refuse(State& state, Refusal refusal, u64 subject, u64 first = 0, u64 second = 0) {
  HostWords& host = *state.host;
  store_relaxed(&host.stopping, 1);
  release_fence();
  if (!is_first_to_set(&state.failed)) return false;
  store_relaxed(&host.report.subject, subject);
  store_relaxed(&host.report.first, first);
  store_relaxed(&host.report.second, second);
  release_fence();
  store_relaxed(&host.report.refusal, static_cast<u64>(refusal));
  return false;
}

CROSSDOCK_HOST_DEVICE bool fits(u64 offset, u64 nbytes, u64 size) { return offset <= size && nbytes <= size - offset; }

struct Put {
  u64 peer;
  u64 source_offset;
  u64 target_offset;
  u64 nbytes;
  bool signals;
  u64 signal;
  u64 add;
};

/// Checks a put. If the result is true and the peer is mapped, the caller must leave the peer.
CROSSDOCK_HOST_DEVICE bool admit(State& state, const Put& put) {
  if (has_failed(state)) return false;
  const u64 peers = load_acquire(&state.peer_count);
  if (put.peer >= peers) return refuse(state, Refusal::bad_peer, put.peer, peers);
  PeerEntry& peer = state.peers[put.peer];
  if (!fits(put.source_offset, put.nbytes, state.source_bytes)) {
    return refuse(state, Refusal::bad_source, put.peer, put.source_offset, put.nbytes);
  }
  if (!fits(put.target_offset, put.nbytes, peer.nbytes)) {
    return refuse(state, Refusal::bad_target, put.peer, put.target_offset, put.nbytes);
  }
  if (put.signals && (put.signal >= peer.signal_count || put.add == 0 || put.add > kMaxAdd)) {
    return refuse(state, Refusal::bad_peer_signal, put.peer, put.signal, put.add);
  }
  if (peer.memory ? enter(peer) : load_relaxed(&peer.closed) == 0) return true;
  if (peer.memory) leave(peer);
  return refuse(state, Refusal::peer_gone, put.peer);
}

/// Does what is left of a put once the group has stored its bytes, if it can: raises the signal, or tells the proxy.
CROSSDOCK_HOST_DEVICE bool finish(State& state, const Put& put) {
  PeerEntry& peer = state.peers[put.peer];
  if (peer.memory) {
    if (put.signals && peer.signals) {
      release_fence();
      add_to(peer.signals + put.signal, put.add);
    }
    leave(peer);
    if (!put.signals || peer.signals) return true;
  }
  Command command;
  command.peer = static_cast<std::uint16_t>(put.peer);
  command.target_offset = put.target_offset;
  command.source_offset = put.source_offset;
  command.nbytes = peer.memory ? 0 : put.nbytes;
  command.signal = static_cast<std::uint16_t>(put.signal);
  command.add = put.add;
  return push(state.queue, command, now() + state.timeout) || refuse(state, Refusal::queue_full, put.peer);
}

CROSSDOCK_FOR_GROUP bool put(const Group& group, void* memory, const Put& put) {
  State& state = *static_cast<State*>(memory);
  const bool leads = group.rank() == 0;
  // The whole group arrives before the leader enters, so that a late thread can't hold up a revoke.
  group.all(true);
  if (!group.all(!leads || admit(state, put))) return false;
  if (char* target = state.peers[put.peer].memory) {
    copy_share(target + put.target_offset, state.source + put.source_offset, put.nbytes, group.rank(), group.size());
    group.all(true);
  }
  return group.all(!leads || finish(state, put));
}

CROSSDOCK_HOST_DEVICE u64 deadline_or_default(const State& state, u64 deadline) {
  return deadline != 0 ? deadline : now() + state.timeout;
}

// Both waits read the clock before the word, so that a thread which was paused past its deadline still looks once more.
CROSSDOCK_HOST_DEVICE bool wait(void* memory, u64 signal, u64 value, u64 deadline) {
  State& state = *static_cast<State*>(memory);
  if (has_failed(state)) return false;
  if (signal >= state.signal_count) return refuse(state, Refusal::bad_own_signal, signal, state.signal_count);
  for (deadline = deadline_or_default(state, deadline); !has_failed(state); pause()) {
    const bool late = now() > deadline;
    u64 seen = load_acquire(state.mapped_signals + signal);
    if (seen < value) seen += load_acquire(state.counted_signals + signal);
    if (seen >= value) return true;
    if (late) return refuse(state, Refusal::wait_timeout, signal, value, seen);
  }
  return false;
}

CROSSDOCK_HOST_DEVICE bool flush(void* memory, u64 deadline) {
  State& state = *static_cast<State*>(memory);
  const u64 queued = load_relaxed(&state.producers.reserved);
  for (deadline = deadline_or_default(state, deadline); !has_failed(state); pause()) {
    const bool late = now() > deadline;
    if (queued == 0 || load_acquire(&state.host->completed) >= queued) return true;
    if (late) return refuse(state, Refusal::flush_timeout, 0);
  }
  return false;
}

}  // namespace crossdock::device::protocol
