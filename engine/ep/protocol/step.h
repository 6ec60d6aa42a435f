#pragma once

// What every stage of a call needs: the step's number and buffer, waiting for peers' flags, and reporting failures.

#include "engine/ep/protocol/thread_group.h"

namespace crossdock::ep {

/// Stops the group, unless it has stopped already. Ranks of this node are told directly, and the proxy tells the rest.
/// A group that masks failures stops only on this rank.
template <class Threads>
CROSSDOCK_DEVICE void fail_group(const Shape& shape, RankState& state, u64 failure) {
  if (!Threads::set_if_zero(&state.failure, failure)) return;
  for (int rank = 0; rank < shape.ranks && !shape.mask_failures; ++rank) {
    if (Flags* flags = state.peers[rank].flags) Threads::store(&flags->peer_failure, failure);
  }
  Threads::store(&state.mailbox->failure, failure);
  Threads::fence();
  Threads::wake_proxy(*state.mailbox);
}

/// One dispatch or combine, as one of its stages sees it. Steps are numbered on the device, so that each replay of a
/// CUDA graph gets new numbers. Any single thread may call any of the methods.
template <class Threads, class CallType>
struct Step {
  using Cause = Failure::Cause;

  /// A call's first stage takes the next number, and its later stages find that number in the call's slot.
  CROSSDOCK_DEVICE Step(const CallType& its_call, bool is_first_stage)
      : call(its_call),
        shape(call.shape),
        state(*call.state),
        number(is_first_stage ? state.next_step : state.steps[call.slot]),
        buffer(static_cast<int>(number % kBuffers)),
        handle(call.handle, shape) {}

  CROSSDOCK_DEVICE const PeerView& self() const { return state.peers[shape.rank]; }
  CROSSDOCK_DEVICE bool is_on_this_node(int rank) const {
    return shape.nodes == 1 || state.peers[rank].flags != nullptr;
  }
  CROSSDOCK_DEVICE bool is_masked(int rank) const {
    return shape.mask_failures && state.masks[rank] != MaskState::none;
  }
  CROSSDOCK_DEVICE int first_expert() const { return shape.rank * shape.local_experts; }
  CROSSDOCK_DEVICE bool is_local(int expert) const {
    return expert >= first_expert() && expert < first_expert() + shape.local_experts;
  }
  CROSSDOCK_DEVICE bool failed() const { return Threads::load_plain(&state.failure) != 0; }

  /// The message that any rank has dispatched in this step.
  CROSSDOCK_DEVICE TokenMessage message_from(int source) const { return {state.peers[source].messages[buffer], shape}; }
  /// This step's staging buffer in a rank of this node.
  CROSSDOCK_DEVICE TokenMessage buffer_of(int rank) const { return {state.peers[rank].buffers[buffer], shape}; }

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

  CROSSDOCK_DEVICE MessageHeader header(int tokens) const {
    MessageHeader made{.signature = signature(),
                       .routing = static_cast<u64>(shape.max_tokens) << 37 | static_cast<u64>(shape.align) << 20 |
                                  static_cast<u64>(shape.experts) << 7 | static_cast<u64>(shape.top_k) << 1 |
                                  (shape.expand ? 1U : 0U),
                       .row_bytes = call.row_bytes,
                       .scale_bytes = call.scale_bytes,
                       .tokens = tokens,
                       .top_k = shape.top_k,
                       .local_experts = shape.local_experts,
                       .rows_per_token = 1,
                       .in_place = call.in_place,
                       .pool_offset = call.pool_offset,
                       .layout = shape.message_layout};
    if constexpr (CallType::kIsCombine) {
      made.rows_per_token = call.rows_per_token();
    } else {
      made.overflows = call.overflows;
      made.pool_bytes = call.segment_bytes;
    }
    return made;
  }

  /// Takes the call slot. One thread calls this, once every block has read the step's number. The host checks that
  /// eager calls don't overlap, but only the device can check a graph's replay.
  CROSSDOCK_DEVICE void begin() const {
    if (state.busy[call.slot] || state.first_unreceived_step + kCallSlots <= number)
      fail(Cause::overlapped, shape.rank);
    state.busy[call.slot] = true;
    state.steps[call.slot] = number;
    state.next_step = number + 1;
  }
  /// Frees the call slot. One thread of the last stage calls this.
  CROSSDOCK_DEVICE void end() const {
    const int other = 1 - call.slot;
    state.busy[call.slot] = false;
    state.first_unreceived_step = state.busy[other] ? state.steps[other] : state.next_step;
  }

  /// Tells the proxy that this step's messages for other nodes are staged.
  CROSSDOCK_DEVICE void command_proxy() const {
    Threads::store(&state.mailbox->commands[buffer], 2 * (number + 1) + (CallType::kIsCombine ? 1 : 0));
    Threads::wake_proxy(*state.mailbox);
  }

  CROSSDOCK_DEVICE void fail(u64 failure) const { fail_group<Threads>(shape, state, failure); }
  CROSSDOCK_DEVICE void fail(Cause cause, int rank) const { fail(Failure{cause, rank, shape.rank}.pack()); }

  /// Reads one of a dispatch's top-k choices from the caller's arrays. The entry has no position yet.
  CROSSDOCK_DEVICE Entry read_entry(int index) const {
    const std::int16_t expert = checked_id(call.experts[index]);
    return {expert, call.labels ? checked_id(call.labels[index]) : expert, 0, call.weights ? call.weights[index] : 1};
  }

  /// Fails if a peer has reported a failure. A peer reports before it reuses memory that this rank may be reading, so
  /// a check after reading proves that the values were good.
  CROSSDOCK_DEVICE void check_peer_failure() const {
    if (const u64 failure = Threads::load(&self().flags->peer_failure)) fail(failure);
  }

  /// Returns once the rank has raised its flag for this step, or has been masked, or the group has failed. `flag_of`
  /// gives the flag of each rank that this stage waits for, and null for any other rank.
  template <class FlagOf>
  CROSSDOCK_DEVICE void await(int rank, const FlagOf& flag_of) const {
    const u64* flag = flag_of(rank);
    if (shape.mask_failures && state.masks[rank] == MaskState::requested) apply_mask(rank);
    if (is_masked(rank) || Threads::load(flag) > number) return;
    const u64 began = Threads::now();
    if (first_wait_ == 0) first_wait_ = began;
    // The timeout runs from this thread's first wait, so that a thread which waits for many ranks in turn doesn't
    // give each a whole timeout. Each still gets half of one, in which to send a heartbeat.
    u64 last_heard = first_wait_;
    u64 heartbeats = kUnseen;
    for (u64 seen = 0; (seen = Threads::load(flag)) <= number;) {
      const u64 now = Threads::now();
      if (now - began < kSpinNs) {
        Threads::pause(nullptr, seen);
        continue;
      }
      // Read `gone` before the flag and the failures. A rank that leaves has sent those first, so they are visible.
      ProxyMailbox& mailbox = *state.mailbox;
      const int gateway = gateway_of(rank);
      const int suspect = Threads::load(&mailbox.gone[gateway]) != 0 ? gateway : rank;
      const u64 gone = Threads::load(&mailbox.gone[suspect]);
      if (Threads::load(flag) > number) return;
      check_peer_failure();
      if (const u64 failure = Threads::load(&mailbox.peer_failure)) fail(failure);
      if (failed()) return;

      // A rank that sends heartbeats is itself waiting for another. It gets longer, so that it can report that one.
      Threads::store(&mailbox.slow_wait_time, now);
      if (const u64 latest = Threads::load(&mailbox.heartbeats[rank]); latest != heartbeats) {
        if (heartbeats != kUnseen) last_heard = now;
        heartbeats = latest;
      }
      const bool silent = now - last_heard > shape.timeout_ns && now - began > shape.timeout_ns / 2;
      const bool overdue = silent || now - began > 3 * shape.timeout_ns;
      if (gone != 0 || (overdue && shape.late_timeout_ns == 0))
        return shape.mask_failures ? apply_mask(rank) : fail(cause_of(gone), suspect);
      if (overdue) {
        // A late rank must not hide a dead one that this thread has yet to wait for.
        for (int other = rank; other < (Threads::kWaitsSequentially ? shape.ranks : rank + 1); ++other)
          require_alive(other, flag_of(other));
        if (now - last_heard > shape.late_timeout_ns || now - began > shape.late_timeout_ns + 2 * shape.timeout_ns)
          fail(Cause::late, rank);
        if (failed()) return;
      }
      Threads::pause(flag, seen);
    }
  }

  /// Waits for the rank's message, and checks that the rank is making the same call. `first_flag_of` is as `flag_of`
  /// above, but gives the flags of buffer 0.
  template <class FlagOf>
  CROSSDOCK_DEVICE void await_message(int rank, const FlagOf& first_flag_of, const TokenMessage& message) const {
    const u64 began = call.wait_ns ? Threads::now() : 0;
    await(rank, [&](int other) {
      const u64* first = first_flag_of(other);
      return first ? first + buffer * kMaxRanks : first;
    });
    if (call.wait_ns) call.wait_ns[rank] += static_cast<std::int64_t>(Threads::now() - began);
    if (is_masked(rank) || failed()) return;
    const MessageHeader theirs = message.header();
    const MessageHeader ours = header(0);
    if (theirs.signature == ours.signature && theirs.routing == ours.routing && theirs.row_bytes == ours.row_bytes &&
        theirs.scale_bytes == ours.scale_bytes) {
      return;
    }
    check_peer_failure();
    fail(Cause::different_call, rank);
  }

  const CallType& call;
  const Shape& shape;
  RankState& state;
  const u64 number;
  const int buffer;
  const DispatchHandle handle;

 private:
  /// A wait only spins at first, since the checks on failures and timeouts read host memory, which is slow from a GPU.
  static constexpr u64 kSpinNs = 100'000;
  static constexpr u64 kUnseen = ~u64{0};

  mutable u64 first_wait_ = 0;

  CROSSDOCK_DEVICE std::int16_t checked_id(std::int64_t expert) const {
    const bool valid = expert >= -1 && expert < shape.experts;
    if (!valid) fail(Cause::bad_expert, shape.rank);
    return static_cast<std::int16_t>(valid ? expert : -1);
  }

  /// The rank through which this rank gets the other's message. A combine's messages come directly.
  CROSSDOCK_DEVICE int gateway_of(int rank) const { return CallType::kIsCombine ? rank : state.peers[rank].gateway; }
  CROSSDOCK_DEVICE static Cause cause_of(u64 gone) {
    return gone != 0 && gone != kUnreachable ? Cause::gone : Cause::silent;
  }

  /// Fails the group if the flag is still down, and the rank or its gateway has gone or answers no heartbeats.
  CROSSDOCK_DEVICE void require_alive(int rank, const u64* flag) const {
    for (int turn = 0; flag && turn < 2; ++turn) {
      const int suspect = turn == 0 ? gateway_of(rank) : rank;
      const u64 gone = Threads::load(&state.mailbox->gone[suspect]);
      if ((gone != 0 || Threads::load(&state.mailbox->silent[suspect]) != 0) && Threads::load(flag) <= number)
        fail(cause_of(gone), suspect);
    }
  }

  /// Leaves the rank out of this step and all later ones. The rank is told, in case it is only slow.
  CROSSDOCK_DEVICE void apply_mask(int rank) const {
    state.masks[rank] = MaskState::applied;
    if (Flags* flags = state.peers[rank].flags)
      Threads::store(&flags->peer_failure, Failure{Cause::masked, rank, shape.rank}.pack());
    Threads::store(&state.mailbox->masked[rank], 1);
    Threads::fence();
    Threads::wake_proxy(*state.mailbox);
  }
};

}  // namespace crossdock::ep
