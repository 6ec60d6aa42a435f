#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "engine/initiator/remote_state.h"
#include "engine/memory/region.h"
#include "engine/transport/transfer_state.h"

namespace crossdock {

class PeerTransfer;

/// What moves a peer's transfers from stage to stage, as the other parts of the initiator see it. SendState implements
/// it. The caller holds the peer's lock, and these do nothing to a transfer that is ending already.
class TransferDriver {
 public:
  /// One of the things that held the transfer back has happened.
  virtual void release_hold(PeerTransfer& transfer) = 0;
  /// Routes the bytes that no link has been given, after a time in which the transfer waited for no peer.
  virtual void resume(PeerTransfer& transfer) = 0;
  /// Goes on to the next round or stage, unless something of this round is still under way.
  virtual void end_round(PeerTransfer& transfer) = 0;
  /// The transfer ends once nothing touches its memory.
  virtual void fail(PeerTransfer& transfer, const Error& error) = 0;

  /// Has the transfer wait until `resume_suspended`.
  virtual void suspend(PeerTransfer& transfer) = 0;
  /// Something that the peer's suspended transfers wait for may have changed. They are tried again soon.
  virtual void resume_suspended() = 0;
  /// Fails the suspended transfers that use the ticket, which the owner could not confirm this time.
  virtual void fail_waiting_for(const std::shared_ptr<RemoteState>& remote, const Error& error) = 0;

 protected:
  ~TransferDriver() = default;
};

/// A write, read, atomic or notification to one peer. Only the initiator sees its members. The peer's lock guards all
/// but the constants.
class PeerTransfer final : public TransferState, public std::enable_shared_from_this<PeerTransfer> {
 public:
  /// In the order of Stats::Transport::kOperations.
  enum class Kind : std::uint8_t { write, read, fetch_add, compare_swap, notify };
  /// In this order. Each of the middle three is skipped if the transfer has nothing for it.
  enum class Stage : std::uint8_t { held, data, atomic, notification, closing, ended };

  /// An atomic, or a transfer's signal.
  struct AtomicOp {
    std::shared_ptr<RemoteState> remote;
    std::uint64_t offset = 0;
    Atomic atomic;
  };

  /// What the user asked for. All of it is dropped when the transfer ends.
  struct Request {
    Layout local;  ///< These two hold the bytes that no link has been given.
    Layout remote;
    Span::Sources regions;
    RemoteSpan::Sources remotes;
    std::optional<AtomicOp> atomic;
    std::optional<std::string> notification;
    /// The transfers that a notification follows, and the watchers that wait for them.
    std::vector<std::pair<std::shared_ptr<TransferState>, std::shared_ptr<Watcher>>> prerequisites;
  };

  /// The data moves in more than one round only if its bytes alias. See aliasing.h.
  struct Rounds {
    bool overlap_checked = false;
    bool repeats_checked = false;
    bool local_work = false;  ///< A thread is examining or copying the bytes, and the round waits for that.
    std::function<void(PeerTransfer&)> next;
  };

  /// `its_driver` is a part of `its_peer`.
  PeerTransfer(std::shared_ptr<PeerState> its_peer, TransferDriver& its_driver, Kind its_kind, std::uint64_t nbytes)
      : TransferState(nbytes), peer(std::move(its_peer)), driver(its_driver), kind(its_kind) {}

  static PeerTransfer& of(const SubTransfer& sub_transfer) {
    return static_cast<PeerTransfer&>(*sub_transfer.transfer);
  }

  bool abort(const Error& why) override;
  Paths paths() const override;

  bool ending() const { return stage >= Stage::closing; }
  bool changes_peer() const { return kind == Kind::write || request.atomic; }
  bool is_atomic() const { return kind == Kind::fetch_add || kind == Kind::compare_swap; }

  /// The transport that counts it: the first that carried any of it, or else the last that was tried.
  std::string_view transport() const;
  void add_path(Path path);
  void clear_paths() { paths_.clear(); }

  void set_value(std::uint64_t old_word) { value_ = old_word; }
  /// The message says what failed, as in "write to decode-0 over tcp failed: ...".
  void set_error(const Error& error);

  /// Names the task whose steps a waiting thread should take for a moment.
  void set_helper(std::shared_ptr<os::Task> task, Duration spin);

  /// Drops all that the transfer holds, and publishes its outcome. The caller must pass the result to `tell`.
  [[nodiscard]] Watchers finish();
  using TransferState::tell;

  const std::shared_ptr<PeerState> peer;
  TransferDriver& driver;
  const Kind kind;
  bool may_compress = true;
  /// These two are set before the transfer starts.
  bool reserved = false;    ///< It is a bare notification with the reserved prefix, which its layer answers for.
  bool persistent = false;  ///< See Endpoint::notify_until_delivered.

  Request request;

  Stage stage = Stage::held;
  std::size_t holds = 0;  ///< How many things must happen before it leaves that stage.
  Instant posted;
  Instant began;          ///< When it was no longer held.
  Instant waiting_since;  ///< When it was last free to move, if it didn't end at once; kNever if it waits for no peer.
  bool suspended = false;
  bool awaits_outage = false;  ///< It is suspended because every route is down.
  BackendSet excluded = 0;     ///< These backends can't use its local memory,
  std::string why_excluded;    ///< and this says why.
  SubTransfers sub_transfers;
  std::uint64_t unreported = 0;  ///< Bytes that links have been given, and have not accounted for.
  Rounds rounds;
  std::shared_ptr<RpcCall> call;
  AccessGuard guard;  ///< Of its local memory.

  // These two are for ActiveTransfers.
  std::list<std::shared_ptr<PeerTransfer>>::iterator position;
  bool indexed = false;

 private:
  void assist(Instant deadline) override;

  std::shared_ptr<os::Task> helper_;
  Duration helper_spin_{};
  std::atomic<bool> has_helper_ = false;
};

using PeerTransfers = std::vector<std::shared_ptr<PeerTransfer>>;

/// The distinct transports, or paths, joined by "+".
std::string join_distinct(const TransferState::Paths& paths, std::string_view TransferState::Path::* field);

}  // namespace crossdock
