#pragma once

// The state of an ExpertGroup. group.cc joins, leaves and closes it, and group_calls.cc runs its calls.

#include <array>
#include <variant>

#include "engine/ep/group.h"
#include "engine/ep/group_lock.h"
#include "engine/ep/lender.h"
#include "engine/ep/proxy.h"
#include "engine/ep/retired_memory.h"
#include "engine/ep/runner.h"
#include "engine/ep/schedule.h"

namespace crossdock::ep {

/// A call between its halves. The slot is free while it holds no call.
struct CallSlot {
  bool is_free() const { return std::holds_alternative<std::monostate>(call); }

  std::variant<std::monostate, DispatchCall, CombineCall> call;
  std::optional<Schedule> schedule;
  Memory offered;  ///< The part of the pool that an in-place dispatch has offered to its peers.
};

/// Every method needs the lock.
struct ExpertGroup::Impl {
  explicit Impl(GroupOptions its_options) : options(std::move(its_options)) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  // Defined in group.cc.
  void join(const AllGather& all_gather, std::optional<Membership::Survivors> survivors = {});
  void rejoin(const AllGather& all_gather, std::optional<Membership::Survivors> survivors = {});
  void leave();
  void interrupt();
  /// The Poll of a call's waits. If it ends the wait, it fails the group first.
  void poll_in_call();
  void close_endpoint(Duration timeout);
  bool has_stuck_rank() const;
  /// The ranks that steps have gone on without, in this membership or else in the last.
  std::vector<int> masked_ranks() const;
  /// Throws std::invalid_argument if the group has been left or closed.
  Membership& require_membership() const;
  /// Throws as `require_membership` does, or if a step has failed.
  void check() const;

  // Defined in group_calls.cc.
  /// Puts the call in the next slot, and returns the copy there.
  template <class CallType>
  CallType& start(const CallType& call);
  template <class CallType>
  CallType& in_flight(int slot);
  /// Runs the call's next iterations.
  template <class CallType>
  void run(const CallType& call, Schedule& schedule, Schedule::Until until, void* stream) const;
  /// Decides whether peers read the input of a combine where it is.
  void offer_in_place(CombineCall& call);
  CallSlot& slot_at(int slot) { return slots.at(static_cast<std::size_t>(slot)); }
  void control(ControlCall call, void* stream) const;

  const BufferLayout& layout() const { return *require_membership().layout; }
  bool on_gpu() const { return options.place.on_gpu(); }

  GroupOptions options;
  GroupLock lock;
  // Each of these may use those above it, so they are destroyed in reverse.
  std::optional<Endpoint> endpoint;
  /// With masks: each rank's endpoint, which outlives its memberships, and through which `regroup` reaches it.
  std::vector<std::optional<Peer>> contacts;
  std::vector<Transfer> close_announcements;
  std::vector<RetiredMemory> retired;
  std::unique_ptr<Runner> runner;
  // The runner's graphs were captured for these two.
  std::vector<int> nodes;
  bool host_relay = false;
  std::unique_ptr<Membership> membership;
  ProxyMailbox* mailbox = nullptr;  ///< Within the membership's memory, as `arena` is.
  char* arena = nullptr;
  std::unique_ptr<Proxy> proxy;
  std::unique_ptr<Lender> lender;  ///< It starts with the first combine that can use it.
  std::int64_t in_place_combines = 0;
  std::array<CallSlot, kCallSlots> slots;
  int next_slot = 0;
  std::int64_t departures = 0;
  std::vector<int> masked_at_departure;
};

}  // namespace crossdock::ep
