#pragma once

// Waiting for a peer's flag, and what ends such a wait: a failure, a mask or a timeout.

#include "engine/ep/protocol/thread_group.h"

namespace crossdock::ep {

/// What waits and failures need of a call's Shape. Rare paths take a copy, so that a kernel's shape needs no address.
struct WaitRules {
  CROSSDOCK_DEVICE explicit WaitRules(const Shape& shape)
      : rank(shape.rank),
        ranks(shape.ranks),
        mask_failures(shape.mask_failures),
        timeout_ns(shape.timeout_ns),
        late_timeout_ns(shape.late_timeout_ns) {}

  int rank;
  int ranks;
  bool mask_failures;
  u64 timeout_ns;
  u64 late_timeout_ns;
};

/// Stops the group, unless it has stopped already. The first `told_ranks` are told directly if they are near, and the
/// proxy tells the rest.
template <class Threads>
CROSSDOCK_RARE void stop_group(RankState& state, int told_ranks, u64 failure) {
  if (!Threads::set_if_zero(&state.failure, failure)) return;
  CROSSDOCK_ROLLED
  for (int rank = 0; rank < told_ranks; ++rank) {
    if (Flags* flags = state.peers[rank].flags) Threads::store(&flags->peer_failure, failure);
  }
  Threads::store(&state.mailbox->failure, failure);
  Threads::fence();
  Threads::wake_proxy();
}

/// A flag, and the rank that must raise it.
struct Awaited {
  const u64* flag = nullptr;  ///< Null if there is nothing to wait for.
  int rank = 0;
};

/// One thread's waits within one iteration. Any single thread may call any of the methods.
template <class Threads>
class Waiter {
 public:
  using Cause = Failure::Cause;

  CROSSDOCK_DEVICE Waiter(const Shape& shape, RankState& its_state) : state(its_state), rules_(shape) {}

  CROSSDOCK_DEVICE bool failed() const { return state.failure != 0; }
  CROSSDOCK_DEVICE bool is_masked(int rank) const {
    return rules_.mask_failures && state.masks[rank] != MaskState::none;
  }
  /// A group that masks failures stops only on this rank.
  CROSSDOCK_DEVICE void fail(u64 failure) const {
    stop_group<Threads>(state, rules_.mask_failures ? 0 : rules_.ranks, failure);
  }
  CROSSDOCK_DEVICE void fail(Cause cause, int rank) const { fail(Failure{cause, rank, rules_.rank}.pack()); }

  /// Fails if a peer has reported a failure. A peer reports before it reuses memory that this rank may be reading, so
  /// a check after reading proves that the values were good.
  CROSSDOCK_DEVICE void check_peer_failure() const {
    if (const u64 failure = device::load_acquire(&state.peers[rules_.rank].flags->peer_failure)) fail(failure);
  }

  /// Returns true once the flag is at least `value`. Returns false if its rank has been masked, or the group has
  /// failed. `all(index)` gives every flag that the iteration waits for along with this one, which is `all(own_index)`.
  template <class All>
  CROSSDOCK_DEVICE bool await(int own_index, u64 value, const All& all) const {
    const Awaited awaited = all(own_index);
    if (rules_.mask_failures && state.masks[awaited.rank] == MaskState::requested) apply_mask(*this, awaited.rank);
    if (is_masked(awaited.rank)) return false;
    if (device::load_acquire(awaited.flag) >= value) return true;
    const u64 began = device::now();
    if (first_wait_ == 0) first_wait_ = began;
    if (Threads::spin(awaited.flag, value, began + kSpinNs)) return true;
    if constexpr (Threads::kWaitsSequentially) {
      // A late rank must not hide a dead one that this thread has yet to wait for.
      return await_slowly(*this, awaited, value, began, [&] {
        for (int index = own_index + 1; index < rules_.ranks; ++index) require_alive(all(index), value);
      });
    } else {
      return await_slowly(*this, awaited, value, began, NoOthers{});
    }
  }

  RankState& state;

 private:
  /// A wait only spins at first, since the checks on failures and timeouts read host memory, which is slow from a GPU.
  static constexpr u64 kSpinNs = 100'000;
  static constexpr u64 kUnseen = ~u64{0};

  struct NoOthers {
    CROSSDOCK_DEVICE void operator()() const {}
  };

  CROSSDOCK_DEVICE static Cause cause_of(u64 gone) {
    return gone != 0 && gone != kUnreachable ? Cause::gone : Cause::silent;
  }

  // The two rare paths take a copy of the waiter, so that a kernel can keep the original in registers.
  template <class CheckOthers>
  CROSSDOCK_RARE static bool await_slowly(Waiter self, Awaited awaited, u64 value, u64 began,
                                          CheckOthers require_others_alive) {
    const WaitRules& rules = self.rules_;
    ProxyMailbox& mailbox = *self.state.mailbox;
    // The timeout runs from this thread's first wait, so that a thread which waits for many ranks in turn doesn't
    // give each a whole timeout. Each still gets half of one, in which to send a heartbeat.
    u64 last_heard = self.first_wait_;
    for (u64 heartbeats = kUnseen;;) {
      // Read `gone` before the flag and the failures. A rank that leaves has sent those first, so they are visible.
      const u64 now = device::now();
      const u64 gone = device::load_acquire(&mailbox.gone[awaited.rank]);
      const u64 seen = device::load_acquire(awaited.flag);
      if (seen >= value) return true;
      self.check_peer_failure();
      if (const u64 failure = device::load_acquire(&mailbox.peer_failure)) self.fail(failure);
      if (self.failed()) return false;

      // A rank that sends heartbeats is itself waiting for another. It gets longer, so that it can report that one.
      device::store_relaxed(&mailbox.slow_wait_time, now);
      if (const u64 latest = device::load_acquire(&mailbox.heartbeats[awaited.rank]); latest != heartbeats) {
        if (heartbeats != kUnseen) last_heard = now;
        heartbeats = latest;
      }
      const bool silent = now - last_heard > rules.timeout_ns && now - began > rules.timeout_ns / 2;
      const bool overdue = silent || now - began > 3 * rules.timeout_ns;
      if (gone != 0 || (overdue && rules.late_timeout_ns == 0)) {
        rules.mask_failures ? apply_mask(self, awaited.rank) : self.fail(cause_of(gone), awaited.rank);
        return false;
      }
      if (overdue) {
        self.require_alive(awaited, value);
        require_others_alive();
        if (now - last_heard > rules.late_timeout_ns || now - began > rules.late_timeout_ns + 2 * rules.timeout_ns)
          self.fail(Cause::late, awaited.rank);
        if (self.failed()) return false;
      }
      Threads::pause(awaited.flag, seen);
    }
  }

  /// Leaves the rank out of this step and all later ones. The rank is told, in case it is only slow.
  CROSSDOCK_RARE static void apply_mask(Waiter self, int rank) {
    self.state.masks[rank] = MaskState::applied;
    if (Flags* flags = self.state.peers[rank].flags)
      Threads::store(&flags->peer_failure, Failure{Cause::masked, rank, self.rules_.rank}.pack());
    Threads::store(&self.state.mailbox->masked[rank], 1);
    Threads::fence();
    Threads::wake_proxy();
  }

  /// Fails the group if the flag is still down, and its rank has gone or answers no heartbeats.
  CROSSDOCK_DEVICE void require_alive(Awaited awaited, u64 value) const {
    if (!awaited.flag) return;
    const u64 gone = device::load_acquire(&state.mailbox->gone[awaited.rank]);
    const bool is_lost = gone != 0 || device::load_acquire(&state.mailbox->silent[awaited.rank]) != 0;
    if (is_lost && device::load_acquire(awaited.flag) < value) fail(cause_of(gone), awaited.rank);
  }

  WaitRules rules_;
  mutable u64 first_wait_ = 0;
};

}  // namespace crossdock::ep
