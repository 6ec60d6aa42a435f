#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/transfer.h"
#include "engine/memory/access_guard.h"
#include "engine/transport/link.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

struct Call;
struct FailureReport;

/// What a Transfer refers to. Guarded by the endpoint's lock; immutable once it has ended.
struct TransferState : std::enable_shared_from_this<TransferState> {
  /// In the order of Stats::Transport::kOperations.
  enum class Kind : std::uint8_t { write, read, fetch_add, compare_swap, notify, revoke };
  /// In this order. Each of the middle three is skipped if there is nothing for it.
  enum class Stage : std::uint8_t { held, data, word, note, closing, ended };

  /// An atomic, or a transfer's signal.
  struct Word {
    std::shared_ptr<RemoteState> holding;
    std::uint64_t offset = 0;
    Atomic atomic;
  };

  /// For `state`, which waiters sleep on.
  static constexpr std::uint32_t kRunning = 0, kAwaited = 1, kEnded = 2;

  TransferState(std::shared_ptr<Core> endpoint, Kind what) : core(std::move(endpoint)), kind(what) {}

  bool ended() const { return state.load(std::memory_order_acquire) == kEnded; }
  bool succeeded() const { return ended() && !error; }
  bool ending() const { return stage >= Stage::closing; }
  bool changes_peer() const { return kind == Kind::write || word; }
  bool is_atomic() const { return kind == Kind::fetch_add || kind == Kind::compare_swap; }

  const std::shared_ptr<Core> core;
  const Kind kind;

  // What was asked for.
  std::shared_ptr<PeerState> peer;
  std::uint64_t nbytes = 0;
  Layout local;  ///< These two hold what no link has been given.
  Layout remote;
  Span::Sources regions;
  RemoteSpan::Sources holdings;
  std::optional<Word> word;
  std::optional<std::string> note;
  std::vector<std::shared_ptr<Watcher>> prerequisites;
  bool of_a_layer = false;  ///< A bare notification with the reserved prefix, which its layer answers for. Constant.
  bool persistent = false;  ///< See Endpoint::notify_until_delivered.
  std::atomic<std::uint32_t> handles = 1;

  // How far it has come.
  Stage stage = Stage::held;
  std::size_t holds = 0;  ///< What must happen before it starts.
  Instant began;
  Instant since;  ///< When it was last free to move, if it didn't end at once.
  bool parked = false;
  bool awaits_outage = false;  ///< It is parked because every route is down.
  BackendSet shunned = 0;      ///< These can't use its local memory,
  std::string why_shunned;     ///< and this says why.
  SubTransfers sub_transfers;
  std::uint64_t unmoved = 0;
  // The data moves in more than one round only if its bytes alias. See aliasing.h.
  bool overlap_checked = false;
  bool repeats_checked = false;
  bool local_work = false;  ///< A thread is examining or copying its bytes, and the round waits for that.
  std::function<void(TransferState&)> next_round;
  std::shared_ptr<Call> call;
  Posted helper;
  AccessGuard guard;
  std::uint64_t number = 0;  ///< These three are for ActiveTransfers.
  std::optional<std::list<std::shared_ptr<TransferState>>::iterator> listed;
  bool indexed = false;

  // How it ended.
  SmallVector<std::pair<std::string_view, std::string_view>> ways;  ///< Transport and path.
  std::optional<std::uint64_t> value;
  std::optional<Error> error;
  std::shared_ptr<FailureReport> report;
  std::atomic<bool> has_report = false;  ///< Lets a handle read `report` without the lock.
  std::atomic<std::uint32_t> state = kRunning;
  std::vector<std::weak_ptr<Watcher>> watchers;

  std::string transport() const;
  std::string path() const;
  /// "write to decode-0 over tcp"
  std::string title() const;
};

}  // namespace crossdock
