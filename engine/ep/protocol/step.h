#pragma once

// What every iteration of a call needs: the step's number, where each chunk's messages and flags are, and their
// headers.

#include "engine/ep/protocol/far_message.h"
#include "engine/ep/protocol/waiting.h"

namespace crossdock::ep {

/// One dispatch or combine, as one of its iterations sees it. Steps and windows are numbered on the device, so that
/// each replay of a CUDA graph gets new numbers. Any single thread may call any of the methods.
template <class Threads, class CallType>
struct Step : Waiter<Threads> {
  using Cause = Failure::Cause;
  using Waiter<Threads>::state;

  /// A call's first iteration takes the next number, and its later iterations find that number in the call's slot.
  CROSSDOCK_DEVICE Step(const CallType& its_call, bool begins)
      : Waiter<Threads>(its_call.shape, *its_call.state),
        call(its_call),
        shape(call.shape),
        handle(call.handle, shape) {
    const RankState::Slot& slot = state.slots[call.slot];
    const u64 even_windows = state.windows[0];
    const u64 odd_windows = state.windows[1];
    number = begins ? state.next_step : slot.step;
    windows_before_ = begins ? (number % 2 == 0 ? even_windows : odd_windows) : slot.windows_before;
  }

  CROSSDOCK_DEVICE const PeerView& self() const { return state.peers[shape.rank]; }
  CROSSDOCK_DEVICE bool is_far(int rank) const { return shape.nodes > 1 && state.peers[rank].is_far; }
  /// Whether this rank receives the far source's tokens for its node, and returns their sums.
  CROSSDOCK_DEVICE bool serves(int source) const { return is_far(source) && state.peers[source].gateway == shape.rank; }
  /// Whether the rank does that for this one.
  CROSSDOCK_DEVICE bool is_served_by(int rank) const { return is_far(rank) && state.peers[rank].far_gateway == rank; }
  CROSSDOCK_DEVICE int first_expert() const { return shape.rank * shape.local_experts; }
  CROSSDOCK_DEVICE bool is_local(int expert) const {
    return expert >= first_expert() && expert < first_expert() + shape.local_experts;
  }

  /// Whether a message goes out for that chunk of a rank with that many tokens. Within the first window, an empty chunk
  /// has none. In any later window that some rank needs, every chunk has one, since it is also a credit: see Schedule.
  CROSSDOCK_DEVICE bool has_message(Chunk chunk, int tokens) const {
    if (chunk.window > 0) return chunk.window * shape.window_tokens() < handle.most_tokens();
    return chunk.index == 0 || shape.first_token_of(chunk) < tokens;
  }
  CROSSDOCK_DEVICE int buffer_of(Chunk chunk) const {
    return static_cast<int>(number % 2 + 2 * (window_of(chunk) % 2));
  }
  /// What the chunk's flags are raised to.
  CROSSDOCK_DEVICE u64 window_of(Chunk chunk) const { return windows_before_ + static_cast<u64>(chunk.window) + 1; }
  /// The index of rank 0's flag for the chunk, in any ChunkFlags.
  CROSSDOCK_DEVICE int flags_of(Chunk chunk) const { return (buffer_of(chunk) * kMaxChunks + chunk.place) * kMaxRanks; }

  /// Where that rank's tokens are read. Unless the rank is far, this is its staging buffer, which a combine uses too.
  CROSSDOCK_DEVICE TokenMessage message_from(int rank, Chunk chunk = {0}) const {
    return {state.peers[rank].tokens.buffer(buffer_of(chunk)), shape};
  }
  /// An inbox or an outbox, by its offset in this rank's relay.
  CROSSDOCK_DEVICE TokenMessage in_relay(std::int64_t offset, Chunk chunk) const {
    return {state.relay.buffer(buffer_of(chunk)) + offset, shape};
  }

  /// Identifies the kind of call. A combine's signature includes the step of the dispatch that it answers, and a
  /// backward dispatch's includes the step of the forward one.
  CROSSDOCK_DEVICE u64 signature() const {
    const u64 element = static_cast<u64>(call.element) << 5;
    if constexpr (CallType::kIsCombine) {
      return static_cast<u64>(handle.step()) << 32 | static_cast<u64>(call.gradient) << 17 | element |
             (call.weighted ? 4U : 0U) | (call.per_expert_rows ? 2U : 0U) | 1;
    } else {
      const u64 format = element | static_cast<u64>(call.fp8) << 3;
      if (!call.forward_handle) return format;
      return static_cast<u64>(DispatchHandle::step_of(call.forward_handle)) << 32 | 1U << 16 | format;
    }
  }

  CROSSDOCK_DEVICE MessageHeader header() const {
    MessageHeader made{.signature = signature(),
                       .routing = call.routing,
                       .row_bytes = call.row_bytes,
                       .scale_bytes = call.scale_bytes,
                       .tokens = call.tokens,
                       .in_place = call.in_place,
                       .loan = call.loan,
                       .offset = call.offset};
    if constexpr (!CallType::kIsCombine) {
      made.overflows = call.overflows;
      made.pool_bytes = call.segment_bytes;
    }
    return made;
  }

  /// Whether the group has failed before the iteration. The host checks that eager calls don't overlap, but only the
  /// device can check a graph's replay.
  CROSSDOCK_DEVICE bool has_failed_before(const Iteration& iteration) const {
    const bool has_failed = this->failed();
    const bool is_busy = state.slots[call.slot].busy;
    const bool is_too_early = state.first_unreceived_step + kCallSlots <= number;
    if (!iteration.begins || !(is_busy || is_too_early)) return has_failed;
    this->fail(Cause::overlapped, shape.rank);
    return true;
  }
  /// Takes the call slot. One thread calls this, once every block has read the step's number.
  CROSSDOCK_DEVICE void begin() const {
    state.slots[call.slot] = {number, windows_before_, true};
    state.next_step = number + 1;
  }
  /// Frees the call slot. One thread of the last iteration calls this.
  CROSSDOCK_DEVICE void end() const {
    const RankState::Slot& other = state.slots[1 - call.slot];
    const int window = shape.window_tokens();
    const int windows = window >= shape.max_tokens ? 1 : (handle.most_tokens() + window - 1) / window;
    state.first_unreceived_step = other.busy ? other.step : state.next_step;
    state.windows[number % 2] = windows_before_ + static_cast<u64>(windows > 1 ? windows : 1);
    state.slots[call.slot].busy = false;
  }

  /// Has the proxy write a chunk of `rows` rows from an outbox to the rank's inbox, and then raise its flag there.
  /// `tokens` is as for TokenMessage. Call `Threads::wake_proxy` afterwards.
  CROSSDOCK_DEVICE void send_far(int rank, RelayRoute route, Chunk chunk, int tokens, int rows) const {
    const MessageLayout& layout = shape.message_layout;
    const std::int64_t start = layout.chunk_at(tokens, chunk);
    const std::int64_t nbytes = layout.rows_at(tokens, chunk) - start + std::int64_t{rows} * layout.row_stride;
    const TokenMessage message = in_relay(route.outbox_at, chunk);
    if (chunk.index == 0) message.header() = header();
    message.header_of(tokens, chunk).nbytes = nbytes;
    const std::int64_t offset = buffer_of(chunk) * state.relay.stride + start;
    const FarMessage far{.sender = shape.rank,
                         .receiver = rank,
                         .flags = flags_of(chunk),
                         .window = window_of(chunk),
                         .source_offset = route.outbox_at + offset,
                         .target_offset = route.inbox_at + offset,
                         .nbytes = nbytes};
    if (!put_message(state, far, [] { Threads::wake_proxy(); })) this->fail(Cause::silent, shape.rank);
  }

  /// Reads one of a dispatch's top-k choices from the caller's arrays. The entry has no position yet.
  CROSSDOCK_DEVICE Entry read_entry(int index) const {
    const std::int64_t expert = call.experts[index];
    const std::int64_t label = call.labels ? call.labels[index] : expert;
    const float weight = call.weights ? call.weights[index] : 1;
    if (expert >= -1 && expert < shape.experts && label >= -1 && label < shape.experts)
      return {static_cast<std::int16_t>(expert), static_cast<std::int16_t>(label), 0, weight};
    this->fail(Cause::bad_expert, shape.rank);
    return {-1, -1, 0, weight};
  }

  /// Waits for the chunk of the rank's message, and returns whether it can be read. At the first chunk, this checks
  /// that the rank is making the same call. `all` is as for Waiter::await.
  template <class All>
  CROSSDOCK_DEVICE bool await_message(int rank, Chunk chunk, const TokenMessage& message, const All& all) const {
    const MessageHeader ours = header();
    const u64 began = call.wait_ns ? device::now() : 0;
    const bool has_come = this->await(rank, window_of(chunk), all);
    if (call.wait_ns) call.wait_ns[rank] += static_cast<std::int64_t>(device::now() - began);
    if (!has_come || chunk.index > 0) return has_come;
    const MessageHeader& theirs = message.header();
    // `&` lets a GPU make the four loads at once.
    if ((theirs.signature == ours.signature) & (theirs.routing == ours.routing) & (theirs.row_bytes == ours.row_bytes) &
        (theirs.scale_bytes == ours.scale_bytes)) {
      return true;
    }
    this->check_peer_failure();
    this->fail(Cause::different_call, rank);
    return false;
  }

  const CallType& call;
  const Shape& shape;
  const DispatchHandle handle;
  u64 number;

 private:
  u64 windows_before_;
};

}  // namespace crossdock::ep
