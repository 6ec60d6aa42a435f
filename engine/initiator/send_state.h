#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/control/rpc_client.h"
#include "engine/initiator/aliasing.h"
#include "engine/initiator/failure_reports.h"
#include "engine/initiator/gpu_event_poller.h"
#include "engine/initiator/peer_transfer.h"
#include "engine/initiator/transfer_index.h"

namespace crossdock {

/// Takes each transfer through its stages to its one end. Used under the endpoint's lock, but for `start`.
class Transfers {
 public:
  explicit Transfers(Core& core);

  /// Takes the lock. Throws std::invalid_argument, with nothing started, if a region or ticket can't be used.
  Transfer start(std::shared_ptr<TransferState> operation, GpuWorks before = {});

  /// One of the things that held it back has happened.
  void satisfy(TransferState& operation);
  /// Something that the peer's parked transfers wait for may have changed.
  void stir(PeerState& peer);
  void moved(const SubTransfer& sub_transfer, std::uint64_t bytes, std::uint64_t old_word = 0);
  /// Goes on to the next round or stage, unless something of this one is still under way.
  void end_round(TransferState& operation);
  /// Routes the bytes that no link has been given, after a time in which it waited for no peer.
  void resume(TransferState& operation);
  /// The link hands these bytes back, to be routed anew once the peer is fenced. It touches them no more.
  void strand(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t length, Instant last_progress);

  /// These do nothing to a transfer that is ending already. It ends once nothing touches its memory.
  void succeed(TransferState& operation);
  void fail(TransferState& operation, const Error& error);
  /// Returns them all, whether or not they were ending already.
  std::vector<Transfer> fail_all(const std::vector<std::shared_ptr<TransferState>>& operations, const Error& error);

  const ActiveTransfers::List& active() const { return active_.all(); }
  /// The active transfers that use a region, an opened ticket or a peer.
  std::vector<std::shared_ptr<TransferState>> users_of(const void* resource) { return active_.users_of(resource); }
  std::optional<Error> take_unseen_failure() { return failures_.take(); }
  void count(Stats& stats) const;
  /// After the threads have stopped.
  void clear() { readiness_->clear(); }

 private:
  /// What the posting thread does itself, once it has let go of the lock.
  struct Poster {
    SubTransfers copies;
    std::uint64_t bytes = 0;
    std::unique_ptr<AliasCheck> repeats;
  };

  void begin(const std::shared_ptr<TransferState>& operation, GpuWorks before, Poster& poster);
  void copy_now(std::unique_lock<std::mutex>& lock, const SubTransfer& sub_transfer);
  /// `poster` is null on any other thread.
  void advance(TransferState& operation, Poster* poster);
  void resume_parked(PeerState& peer);
  /// These return whether their stage is over.
  bool move_data(TransferState& operation, Poster* poster);
  bool apply_word(TransferState& operation, Poster* poster);
  bool send_note(TransferState& operation);
  bool post(TransferState& operation, SubTransfers sub_transfers, Poster* poster);
  bool call(TransferState& operation, CallKind kind, std::string body);
  void on_answer(TransferState& operation, const Answer& answer);
  static bool park(TransferState& operation);
  void finish_stage(TransferState& operation);
  void leave_persistent_notes(TransferState& operation);
  void close(TransferState& operation);
  void conclude(TransferState& operation);

  Core& core_;
  ActiveTransfers active_;
  FailureReports failures_;
  std::shared_ptr<GpuEventPoller> readiness_;
  Stats::Transfers counts_;
};

}  // namespace crossdock
