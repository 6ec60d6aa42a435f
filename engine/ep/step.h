#pragma once

// One step of the protocol: its flags, waits and failures. It runs on the CPU and the GPU alike, through a Crew.
//
// A Crew is the threads of one block, or one thread of the host:
//   each(n, f)            calls f(0..n) among them, and then waits for all
//   scan(values, n)       turns values[0..n] into the sums of those before each
//   any(condition)        whether it holds for any of them
//   scratch()             room for 2 * kMaxExperts + 1 numbers
//   is_first_block()      and is_last_block(), which waits for this block and is true for the last to call it
//   go_on_alone()         the following calls are no longer shared with other blocks
//   each_everywhere(n, f) calls f(0..n) across all blocks, and doesn't wait
//   share_out(n, f)       calls f(0..n) across all blocks, a warp for each; f may call fill(bytes, count, value)
//   spread(job), sum(job) move rows, across all blocks: see jobs.h
//   count_entries(step)   fills the entries and counts of this rank's parcels
// and, for any one thread: load, peek (which orders nothing), store, claim, fence, now, pause and ring.
// kWaitsInTurn says whether one thread waits for all ranks, one after another.

#include "engine/ep/format.h"

#ifdef __CUDACC__
#define CROSSDOCK_STEP __device__ __forceinline__
#else
#define CROSSDOCK_STEP inline
#endif

namespace crossdock::ep {

template <class Crew>
struct Step {
  using Cause = Failure::Cause;

  CROSSDOCK_STEP Step(const Call& its_call, bool begins)
      : call(its_call),
        shape(call.shape),
        state(*call.state),
        number(begins ? state.next_step : state.steps[call.lane]),
        slot(static_cast<int>(number % kSlots)),
        handle(call.handle, shape) {}

  CROSSDOCK_STEP const Contact& self() const { return state.contacts[shape.rank]; }
  CROSSDOCK_STEP bool is_near(int rank) const { return shape.nodes == 1 || state.contacts[rank].flags != nullptr; }
  CROSSDOCK_STEP bool is_masked(int rank) const { return shape.masks && state.masked[rank] != Mask::none; }
  CROSSDOCK_STEP int first_expert() const { return shape.rank * shape.local_experts; }
  CROSSDOCK_STEP bool is_local(int expert) const {
    return expert >= first_expert() && expert < first_expert() + shape.local_experts;
  }
  CROSSDOCK_STEP bool failed() const { return Crew::peek(&state.failure) != 0; }
  CROSSDOCK_STEP Parcel parcel_of(int source) const { return {state.contacts[source].parcels[slot], shape}; }
  CROSSDOCK_STEP Parcel slot_of(int rank) const { return {state.contacts[rank].slots[slot], shape}; }

  /// A combine's names the dispatch that it answers, and a backward dispatch's names the forward one.
  CROSSDOCK_STEP Word signature() const {
    const Word form = static_cast<Word>(call.element) << 5 | static_cast<Word>(call.scaling) << 3 |
                      (call.weighted ? 4U : 0U) | (call.apart ? 2U : 0U) | static_cast<Word>(call.gradient) << 17;
    if (call.forward_handle) return static_cast<Word>(Handle::step_of(call.forward_handle)) << 32 | form | 1U << 16;
    return call.combines ? static_cast<Word>(handle.step()) << 32 | form | 1 : form;
  }
  CROSSDOCK_STEP Header header(int tokens) const {
    const Word routing = static_cast<Word>(shape.max_tokens) << 37 | static_cast<Word>(shape.align) << 20 |
                         static_cast<Word>(shape.experts) << 7 | static_cast<Word>(shape.top_k) << 1 |
                         (shape.expand ? 1U : 0U);
    return {signature(),      routing,        call.row_bytes,      call.scale_bytes,    tokens,
            call.overflows,   shape.top_k,    shape.local_experts, call.rows_a_token(), call.direct,
            call.pool_offset, call.pool_room, shape.parts};
  }

  /// By one thread, once every block has read the number. The host keeps calls in turn, but not those of a graph.
  CROSSDOCK_STEP void begin() const {
    if (state.busy[call.lane] || state.received + kLanes <= number) fail(Cause::overlapped, shape.rank);
    state.busy[call.lane] = true;
    state.steps[call.lane] = number;
    state.next_step = number + 1;
  }
  /// By one thread of the last stage.
  CROSSDOCK_STEP void end() const {
    const int other = 1 - call.lane;
    state.busy[call.lane] = false;
    state.received = state.busy[other] ? state.steps[other] : state.next_step;
  }

  CROSSDOCK_STEP void command_proxy() const {
    Crew::store(&state.desk->commands[slot], 2 * (number + 1) + (call.combines ? 1 : 0));
    Crew::ring(*state.desk);
  }

  // The rest is for any one thread.

  CROSSDOCK_STEP void fail(Word failure) const {
    if (!Crew::claim(&state.failure, failure)) return;
    for (int rank = 0; rank < shape.ranks && !shape.masks; ++rank) {
      if (Flags* flags = state.contacts[rank].flags) Crew::store(&flags->alarm, failure);
    }
    Crew::store(&state.desk->failure, failure);
    Crew::fence();
    Crew::ring(*state.desk);
  }
  CROSSDOCK_STEP void fail(Cause cause, int culprit) const { fail(Failure{cause, culprit, shape.rank}.word()); }

  /// One of the caller's entries, with no position yet.
  CROSSDOCK_STEP Entry entry_of(int index) const {
    const std::int16_t expert = checked_id(call.experts[index]);
    return {expert, call.labels ? checked_id(call.labels[index]) : expert, 0, call.weights ? call.weights[index] : 1};
  }

  /// After reading a peer's memory: it raises the alarm before it stops keeping that memory for us.
  CROSSDOCK_STEP void heed_alarm() const {
    if (const Word alarm = Crew::load(&self().flags->alarm)) fail(alarm);
  }

  /// `flag_of` gives the flag of each rank that this stage waits for, and null for any other.
  template <class FlagOf>
  CROSSDOCK_STEP void await(int rank, const FlagOf& flag_of) const {
    const Word* flag = flag_of(rank);
    if (shape.masks && state.masked[rank] == Mask::asked) mask(rank);
    if (is_masked(rank) || Crew::load(flag) > number) return;
    const Word began = Crew::now();
    if (first_wait_ == 0) first_wait_ = began;
    // Where one thread waits for each rank in turn, each gets only as long as it needs to show a pulse.
    Word heard = first_wait_;
    Word pulses = kUnseen;
    for (Word seen = 0; (seen = Crew::load(flag)) <= number;) {
      const Word now = Crew::now();
      if (now - began < kQuickWaitNs) {
        Crew::pause(nullptr, seen);
        continue;
      }
      // In this order: a rank that leaves has sent its alarm and its flags first.
      Desk& desk = *state.desk;
      const int gateway = gateway_of(rank);
      const int suspect = Crew::load(&desk.gone[gateway]) != 0 ? gateway : rank;
      const Word gone = Crew::load(&desk.gone[suspect]);
      if (Crew::load(flag) > number) return;
      heed_alarm();
      if (const Word alarm = Crew::load(&desk.alarm)) fail(alarm);
      if (failed()) return;

      // One that is itself waiting for the culprit gets longer, in which to say who that is.
      Crew::store(&desk.waiting, now);
      if (const Word latest = Crew::load(&desk.pulses[rank]); latest != pulses) {
        if (pulses != kUnseen) heard = now;
        pulses = latest;
      }
      const bool silent = now - heard > shape.timeout_ns && now - began > shape.timeout_ns / 2;
      const bool overdue = silent || now - began > 3 * shape.timeout_ns;
      if (gone != 0 || (overdue && shape.late_timeout_ns == 0))
        return shape.masks ? mask(rank) : fail(cause_of(gone), suspect);
      if (overdue) {
        // A late rank must not hide a dead one whose turn is yet to come.
        for (int other = rank; other < (Crew::kWaitsInTurn ? shape.ranks : rank + 1); ++other)
          require_heartbeat(other, flag_of(other));
        if (now - heard > shape.late_timeout_ns || now - began > shape.late_timeout_ns + 2 * shape.timeout_ns)
          fail(Cause::late, rank);
        if (failed()) return;
      }
      Crew::pause(flag, seen);
    }
  }

  /// Waits for the rank's parcel, and checks that it is of the same call. The flags are those of the first slot.
  template <class FlagOf>
  CROSSDOCK_STEP void await_parcel(int rank, const FlagOf& first_flag_of, const Parcel& parcel) const {
    const Word began = call.waits ? Crew::now() : 0;
    await(rank, [&](int other) {
      const Word* first = first_flag_of(other);
      return first ? first + slot * kMaxRanks : first;
    });
    if (call.waits) call.waits[rank] += static_cast<std::int64_t>(Crew::now() - began);
    if (is_masked(rank) || failed()) return;
    const Header theirs = parcel.header();
    const Header ours = header(0);
    if (theirs.signature == ours.signature && theirs.routing == ours.routing && theirs.row_bytes == ours.row_bytes &&
        theirs.scale_bytes == ours.scale_bytes) {
      return;
    }
    heed_alarm();
    fail(Cause::out_of_step, rank);
  }

  const Call& call;
  const Shape& shape;
  State& state;
  const Word number;
  const int slot;
  const Handle handle;

 private:
  static constexpr Word kQuickWaitNs = 100'000;
  static constexpr Word kUnseen = ~Word{0};

  mutable Word first_wait_ = 0;

  CROSSDOCK_STEP std::int16_t checked_id(std::int64_t expert) const {
    const bool valid = expert >= -1 && expert < shape.experts;
    if (!valid) fail(Cause::bad_expert, shape.rank);
    return static_cast<std::int16_t>(valid ? expert : -1);
  }

  CROSSDOCK_STEP int gateway_of(int rank) const { return call.combines ? rank : state.contacts[rank].gateway; }
  CROSSDOCK_STEP static Cause cause_of(Word gone) {
    return gone != 0 && gone != kUnreachable ? Cause::gone : Cause::silent;
  }

  /// Fails the group if the flag is still down, and the rank or its gateway has gone or answers no heartbeats.
  CROSSDOCK_STEP void require_heartbeat(int rank, const Word* flag) const {
    for (int turn = 0; flag && turn < 2; ++turn) {
      const int suspect = turn == 0 ? gateway_of(rank) : rank;
      const Word gone = Crew::load(&state.desk->gone[suspect]);
      if ((gone != 0 || Crew::load(&state.desk->silent[suspect]) != 0) && Crew::load(flag) <= number)
        fail(cause_of(gone), suspect);
    }
  }

  CROSSDOCK_STEP void mask(int rank) const {
    state.masked[rank] = Mask::applied;
    if (Flags* flags = state.contacts[rank].flags)
      Crew::store(&flags->alarm, Failure{Cause::masked, rank, shape.rank}.word());
    Crew::store(&state.desk->masked[rank], 1);
    Crew::fence();
    Crew::ring(*state.desk);
  }
};

}  // namespace crossdock::ep
