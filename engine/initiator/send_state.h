#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "engine/initiator/aliasing.h"
#include "engine/initiator/deadlines.h"
#include "engine/initiator/failure_reports.h"
#include "engine/initiator/gpu_event_poller.h"
#include "engine/initiator/inline_copy.h"
#include "engine/initiator/plan.h"

namespace crossdock {

/// What the initiator's parts of all peers share. Each member is thread-safe.
struct InitiatorContext {
  InitiatorContext(const RegionTable& its_regions, os::Executor& workers)
      : regions(its_regions), gpu_events(std::make_shared<GpuEventPoller>(workers)) {}

  const RegionTable& regions;
  const std::shared_ptr<GpuEventPoller> gpu_events;
  TransferIndex index;
  FailureReports failures;
  Counters counters;
};

/// The initiator's part of one peer. It takes each transfer to that peer through its stages to its one end. Used under
/// the peer's lock, but where it says otherwise.
class SendState final : public TransferDriver {
 public:
  /// Puts a notification in this endpoint's own queue, for when the peer is this endpoint.
  using SelfDelivery = std::function<void(std::string_view payload)>;

  SendState(InitiatorContext& context, Pairing& pairing, SelfDelivery deliver_to_self);

  /// Takes the lock. Throws std::invalid_argument, with nothing started, if a region or a ticket can't be used.
  void start(const std::shared_ptr<PeerTransfer>& transfer, GpuWorks before = {});
  InlineCopier& inline_copier() { return inline_copier_; }

  const ActiveTransfers& active() const { return active_; }
  OpenTickets& tickets() { return tickets_; }
  RouteTable& routes() { return routes_; }
  Failover& failover() { return failover_; }
  Deadlines& deadlines() { return deadlines_; }

  /// Replies once nothing of this endpoint's can touch the revoked ticket's memory.
  void on_drain(const IncomingCall& call, const DrainCall& arguments);
  void on_session_lost();
  void on_peer_lost(const Error& error);
  void add_stats(Stats& stats) const;
  /// Drops the links and routes, after the endpoint's threads have stopped.
  void clear();

  void release_hold(PeerTransfer& transfer) override;
  void resume(PeerTransfer& transfer) override;
  void end_round(PeerTransfer& transfer) override;
  void fail(PeerTransfer& transfer, const Error& error) override;
  void suspend(PeerTransfer& transfer) override;
  void resume_suspended() override;
  void fail_waiting_for(const std::shared_ptr<RemoteState>& remote, const Error& error) override;

 private:
  /// What the calling thread does itself, once it has let go of the lock.
  struct UnlockedWork {
    bool is_poster = false;  ///< The thread is the one that has just posted the transfer.
    bool may_copy = false;   ///< The thread may copy a small transfer's data.
    SubTransfers copies;
    std::uint64_t copy_bytes = 0;
    std::shared_ptr<os::Task> first_step;
    std::unique_ptr<AliasCheck> repeats;
  };

  /// Why the owner could not confirm a ticket, and when it said so.
  struct Refusal {
    Error error;
    Instant time;
  };
  using Refusals = std::map<std::shared_ptr<RemoteState>, Refusal>;

  void check(const PeerTransfer& transfer) const;
  void advance(PeerTransfer& transfer, UnlockedWork& work);
  void advance(PeerTransfer& transfer, bool may_copy = false);
  void next_stage(PeerTransfer& transfer);
  void retry_suspended();
  void fail_if_refused(PeerTransfer& transfer, const Refusals& refused);

  /// These return whether their stage is over.
  bool move_data(PeerTransfer& transfer, UnlockedWork& work);
  bool apply_atomic(PeerTransfer& transfer, UnlockedWork& work);
  bool send_notification(PeerTransfer& transfer);

  bool confirm_tickets(const PeerTransfer& transfer);
  /// Suspends the transfer until the owner has replied to some call, and returns false.
  bool await_owner(PeerTransfer& transfer);
  void post(PeerTransfer& transfer, const SubTransfers& parts, UnlockedWork& work);
  static void copy_unlocked(const SubTransfers& parts);
  void call(PeerTransfer& transfer, CallKind kind, std::string body);
  void on_reply(PeerTransfer& transfer, const RpcReply& reply);

  void close(PeerTransfer& transfer);
  void conclude(PeerTransfer& transfer);
  void release_next_persistent(const PeerTransfer& ended);

  InitiatorContext& context_;
  Pairing& pairing_;
  PeerState& peer_;
  SelfDelivery deliver_to_self_;
  CounterShard& counters_;

  ActiveTransfers active_;
  Failover failover_;
  OpenTickets tickets_;
  RouteTable routes_;
  Planner planner_;
  Deadlines deadlines_;
  InlineCopier inline_copier_;

  PeerTransfers suspended_;
  std::size_t suspended_tickets_ = 0;
  std::size_t ended_while_suspended_ = 0;  ///< Since the last retry.
  Refusals refused_;                       ///< Since the last retry.
  bool retry_scheduled_ = false;
  Instant next_retry_;
  /// The notifications that are sent until delivered. Only the first is under way.
  std::deque<std::shared_ptr<PeerTransfer>> persistent_;
};

}  // namespace crossdock
