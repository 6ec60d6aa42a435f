#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/core/active_transfers.h"
#include "engine/core/aliasing.h"
#include "engine/core/caller.h"
#include "engine/core/detached.h"
#include "engine/core/operation.h"
#include "engine/core/readiness.h"

namespace crossdock {

/// Takes each transfer through its stages to its one end. Used under the endpoint's lock, but for `start`.
class Transfers {
 public:
  explicit Transfers(Core& core);

  /// Takes the lock. Throws std::invalid_argument, with nothing started, if a region or ticket can't be used.
  Transfer start(std::shared_ptr<Operation> operation, GpuWorks before = {});

  /// One of the things that held it back has happened.
  void satisfy(Operation& operation);
  /// Something that the peer's parked transfers wait for may have changed.
  void stir(PeerState& peer);
  void moved(const Leg& leg, std::uint64_t bytes, std::uint64_t old_word = 0);
  /// Goes on to the next round or stage, unless something of this one is still under way.
  void end_round(Operation& operation);
  /// Routes the bytes that no link has been given, after a time in which it waited for no peer.
  void resume(Operation& operation);
  /// The link hands these bytes back, to be routed anew once the peer is fenced. It touches them no more.
  void strand(const Leg& leg, std::uint64_t offset, std::uint64_t length, Instant last_progress);

  /// These do nothing to a transfer that is ending already. It ends once nothing touches its memory.
  void succeed(Operation& operation);
  void fail(Operation& operation, const Error& error);
  /// Returns them all, whether or not they were ending already.
  std::vector<Transfer> fail_all(const std::vector<std::shared_ptr<Operation>>& operations, const Error& error);

  const ActiveTransfers::List& active() const { return active_.all(); }
  /// The active transfers that use a region, an opened ticket or a peer.
  std::vector<std::shared_ptr<Operation>> users_of(const void* resource) { return active_.users_of(resource); }
  std::optional<Error> take_unseen_failure() { return failures_.take(); }
  void count(Stats& stats) const;
  /// After the threads have stopped.
  void clear() { readiness_->clear(); }

 private:
  /// What the posting thread does itself, once it has let go of the lock.
  struct Poster {
    Legs copies;
    std::uint64_t bytes = 0;
    std::unique_ptr<AliasCheck> repeats;
  };

  void begin(const std::shared_ptr<Operation>& operation, GpuWorks before, Poster& poster);
  void copy_now(std::unique_lock<std::mutex>& lock, const Leg& leg);
  /// `poster` is null on any other thread.
  void advance(Operation& operation, Poster* poster);
  void resume_parked(PeerState& peer);
  /// These return whether their stage is over.
  bool move_data(Operation& operation, Poster* poster);
  bool apply_word(Operation& operation, Poster* poster);
  bool send_note(Operation& operation);
  bool post(Operation& operation, Legs legs, Poster* poster);
  bool call(Operation& operation, CallKind kind, std::string body);
  void on_answer(Operation& operation, const Answer& answer);
  static bool park(Operation& operation);
  void finish_stage(Operation& operation);
  void leave_persistent_notes(Operation& operation);
  void close(Operation& operation);
  void conclude(Operation& operation);

  Core& core_;
  ActiveTransfers active_;
  FailureReports failures_;
  std::shared_ptr<Readiness> readiness_;
  Stats::Transfers counts_;
};

}  // namespace crossdock
