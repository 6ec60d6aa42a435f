#include "engine/initiator/send_state.h"

#include <stdexcept>

#include "engine/endpoint/engine.h"
#include "engine/initiator/failover.h"
#include "engine/initiator/plan.h"
#include "engine/os/system.h"
#include "engine/rdma/nic_set.h"

namespace crossdock {
namespace {

using Stage = TransferState::Stage;
using Kind = TransferState::Kind;

constexpr std::size_t kFewParked = 32;
constexpr int kRestPerPass = 8;
constexpr Duration kPauseForRoom = 5ms;

void check_holding(const TransferState& operation, const RemoteState& holding) {
  if (holding.peer != operation.peer) {
    throw std::invalid_argument(
        fmt::format("one transfer can't reach both {} and {}, or use tickets that different endpoints opened",
                    operation.peer->label(), holding.peer->label()));
  }
  if (holding.closed) throw std::invalid_argument("the remote is closed");
}

void note_way(TransferState& operation, std::string_view transport, std::string_view path) {
  const std::pair way(transport, path);
  if (std::ranges::count(operation.ways, way) == 0) operation.ways.push_back(way);
}

void note_control(TransferState& operation, const Session& session) {
  if (operation.ways.empty()) note_way(operation, session.acquaintance().local ? "shm" : "tcp", "control");
}

}  // namespace

Transfers::Transfers(Core& core) : core_(core), readiness_(std::make_shared<GpuEventPoller>(core.workers)) {}

Transfer Transfers::start(std::shared_ptr<TransferState> operation, GpuWorks before) {
  Poster poster;
  auto lock = core_.enter();
  begin(operation, std::move(before), poster);
  for (const auto& sub_transfer : poster.copies) copy_now(lock, *sub_transfer);
  const std::shared_ptr<os::Task> task =
      std::exchange(operation->helper.start_here, false) ? operation->helper.task : nullptr;
  lock.unlock();
  if (task) task->run_here();
  if (poster.repeats) poster.repeats->resend_repeats_unlocked();
  return Transfer(std::move(operation), true);
}

void Transfers::begin(const std::shared_ptr<TransferState>& operation, GpuWorks before, Poster& poster) {
  if (operation->peer->core.get() != &core_) throw std::invalid_argument("the peer is another endpoint's");
  check_regions(core_, operation->regions, operation->kind == Kind::read);
  for (const auto& holding : operation->holdings) check_holding(*operation, *holding);
  if (operation->word) check_holding(*operation, *operation->word->holding);
  // So that it learns whether the peer has died or restarted, and doesn't copy into a dead one's memory.
  core_.connections.check_pulse(operation->peer);

  operation->number = ++counts_.started;
  active_.add(operation);
  if (!before.empty()) {
    ++operation->holds;
    readiness_->hold(operation, std::move(before));
  }
  if (operation->persistent) {
    operation->holds += operation->peer->persistent_notes.empty() ? 0U : 1U;
    operation->peer->persistent_notes.push_back(operation);
  }
  if (operation->holds == 0) {
    operation->stage = Stage::data;
    operation->began = Clock::now();
    advance(*operation, &poster);
  }
}

// A page fault in the copy would otherwise stall the transfers of every peer.
void Transfers::copy_now(std::unique_lock<std::mutex>& lock, const SubTransfer& sub_transfer) {
  if (sub_transfer.operation->ending()) return;
  bool copied = false;
  lock.unlock();
  try {
    copied = sub_transfer.link->copy_now(sub_transfer);
  } catch (const std::exception& error) {
    sub_transfer.report_failure(error);
  }
  lock.lock();
  if (copied) moved(sub_transfer, sub_transfer.nbytes());
}

void Transfers::satisfy(TransferState& operation) {
  if (operation.ending() || --operation.holds > 0) return;
  operation.began = Clock::now();
  finish_stage(operation);
}

void Transfers::finish_stage(TransferState& operation) {
  operation.stage = static_cast<Stage>(static_cast<int>(operation.stage) + 1);
  resume(operation);
}

void Transfers::advance(TransferState& operation, Poster* poster) {
  try {
    if (operation.stage == Stage::data && move_data(operation, poster)) operation.stage = Stage::word;
    if (operation.stage == Stage::word && apply_word(operation, poster)) operation.stage = Stage::note;
    if (operation.stage == Stage::note && send_note(operation)) return succeed(operation);
  } catch (const std::exception& error) {
    return fail(operation, as_error(error));
  }
  // What the poster copies by itself waits for no peer, and so needs no deadline.
  if (poster && poster->bytes > 0 && poster->bytes == operation.unmoved) return;
  if (operation.since == Instant{}) operation.since = operation.persistent ? kNever : Clock::now();
  core_.deadlines.watch();
}

bool Transfers::park(TransferState& operation) {
  if (!std::exchange(operation.parked, true)) operation.peer->parked.push_back(operation.shared_from_this());
  return false;
}

void Transfers::stir(PeerState& peer) {
  if (peer.parked.empty() || std::exchange(peer.stirred, true)) return;
  core_.defer([this, stirred = peer.shared_from_this()] { resume_parked(*stirred); }, peer.next_stir);
}

void Transfers::resume_parked(PeerState& peer) {
  const Instant began = Clock::now();
  peer.stirred = false;
  for (const auto& operation : std::exchange(peer.parked, {})) {
    operation->parked = false;
    if (!operation->ending()) advance(*operation, nullptr);
  }
  // When many wait and each event frees only one, a pass for every event would cost the square of their number.
  const Instant now = Clock::now();
  peer.next_stir = peer.parked.size() > kFewParked ? now + kRestPerPass * (now - began) : Instant{};
}

bool Transfers::move_data(TransferState& operation, Poster* poster) {
  // Every ticket is checked before a byte moves, the signal's too.
  operation.awaits_outage = false;
  bool confirmed = true;
  const auto confirm = [&](const std::shared_ptr<RemoteState>& holding, Access wanted) {
    if (core_.router.confirm(holding)) {
      require_access(holding->grant.value().access, wanted);
    } else {
      confirmed = false;
    }
  };
  for (const auto& holding : operation.holdings) {
    confirm(holding, operation.kind == Kind::write ? Access::write : Access::read);
  }
  if (operation.word) confirm(operation.word->holding, operation.is_atomic() ? Access::read_write : Access::write);
  if (!confirmed) return park(operation);
  if (operation.changes_peer() && !writes_settled(*operation.peer)) return park(operation);
  if (operation.remote.nbytes() == 0) return operation.unmoved == 0 && !operation.local_work && !operation.next_round;
  if (!std::exchange(operation.overlap_checked, true) && may_overlap_itself(operation) &&
      !AliasCheck(operation).separate()) {
    return false;
  }

  auto repeats =
      !operation.repeats_checked && may_repeat_target(operation) ? std::make_unique<AliasCheck>(operation) : nullptr;
  SubTransfers sub_transfers = plan_data(operation);
  if (sub_transfers.empty()) return park(operation);
  operation.repeats_checked = true;
  operation.local.clear();
  operation.remote.clear();
  post(operation, std::move(sub_transfers), poster);
  // The posting thread's own copy goes in order.
  if (!repeats || (poster && poster->copies.size() == 1 && poster->bytes == operation.nbytes)) return false;
  operation.local_work = true;
  if (poster) {
    poster->repeats = std::move(repeats);
  } else {
    repeats->resend_repeats();
  }
  return false;
}

bool Transfers::apply_word(TransferState& operation, Poster* poster) {
  if (!operation.word) return true;
  const TransferState::Word& word = *operation.word;
  if (!core_.router.confirm(word.holding)) return park(operation);
  const std::optional<std::shared_ptr<const SubTransfer>> sub_transfer = plan_word(operation, word);
  if (!sub_transfer) return park(operation);
  if (*sub_transfer) return post(operation, SubTransfers(*sub_transfer), poster);
  Writer out;
  out.put(word.holding->ticket.credential).put(word.offset).put(word.atomic).flag(!operation.is_atomic());
  return call(operation, CallKind::atomic, out.take());
}

bool Transfers::send_note(TransferState& operation) {
  if (!operation.note) return true;
  if (operation.peer->incarnation == core_.incarnation && !operation.persistent) {
    // An endpoint's notifications to itself need no connection, which its transports may not even allow.
    if (operation.ways.empty()) note_way(operation, core_.uses_local_sockets ? "shm" : "tcp", "control");
    core_.inbox.deliver(operation.peer, *operation.note);
    return true;
  }
  return call(operation, CallKind::note, operation.persistent ? *operation.note : std::move(*operation.note));
}

bool Transfers::post(TransferState& operation, SubTransfers sub_transfers, Poster* poster) {
  const std::size_t first = operation.sub_transfers.size();
  if (first == 0) {
    operation.sub_transfers = std::move(sub_transfers);
  } else {
    for (const auto& sub_transfer : sub_transfers) operation.sub_transfers.push_back(sub_transfer);
  }
  for (const auto& sub_transfer : std::span(operation.sub_transfers.begin() + first, operation.sub_transfers.end())) {
    if (first == 0 || sub_transfer->action != Action::atomic)
      note_way(operation, sub_transfer->link->transport(), sub_transfer->link->path());
    Posted posted = sub_transfer->link->post(sub_transfer, poster && operation.nbytes <= kInlineBytes);
    if (posted.result) {
      if (operation.is_atomic()) operation.value = posted.result;
      continue;
    }
    operation.unmoved += sub_transfer->unmoved = sub_transfer->nbytes();
    if (posted.copy_now && poster) {
      poster->copies.push_back(sub_transfer);
      poster->bytes += sub_transfer->nbytes();
      continue;
    }
    posted.start_here &= poster && operation.sub_transfers.size() == first + 1;
    if (posted.task && !posted.start_here) posted.task->wake();
    operation.helper = std::move(posted);
  }
  return operation.unmoved == 0;
}

void Transfers::moved(const SubTransfer& sub_transfer, std::uint64_t bytes, std::uint64_t old_word) {
  TransferState& operation = *sub_transfer.operation;
  if (operation.ending()) return;
  if (operation.is_atomic()) operation.value = old_word;
  operation.unmoved -= bytes;
  sub_transfer.unmoved -= bytes;
  end_round(operation);
}

void Transfers::end_round(TransferState& operation) {
  if (operation.ending() || operation.unmoved > 0 || operation.remote.nbytes() > 0) return;
  if (operation.local_work) {
    operation.since = kNever;
  } else if (operation.next_round) {
    std::exchange(operation.next_round, nullptr)(operation);
  } else {
    finish_stage(operation);
  }
}

void Transfers::resume(TransferState& operation) {
  operation.since = {};
  advance(operation, nullptr);
}

void Transfers::strand(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t length,
                       Instant last_progress) {
  TransferState& operation = *sub_transfer.operation;
  if (operation.ending()) return;
  operation.since = std::max(operation.since, last_progress);
  operation.local.append_slice(sub_transfer.local, offset, length);
  operation.remote.append_slice(sub_transfer.remote, offset, length);
  operation.unmoved -= length;
  sub_transfer.unmoved -= length;
  sub_transfer.stranded += length;
  operation.ways.clear();
  for (const auto& used : operation.sub_transfers) {
    if (used->stranded < used->nbytes()) note_way(operation, used->link->transport(), used->link->path());
  }
  park(operation);
  stir(*operation.peer);
}

bool Transfers::call(TransferState& operation, CallKind kind, std::string body) {
  if (operation.peer->session) note_control(operation, *operation.peer->session);
  // The operation is active, and so alive, until it abandons the call.
  operation.call = operation.peer->calls.call(
      kind, std::move(body), [this, &operation](const Answer& answer) { on_answer(operation, answer); });
  operation.call->persistent = operation.persistent;
  return false;
}

void Transfers::on_answer(TransferState& operation, const Answer& answer) {
  if (answer.error) {
    if (answer.session) operation.call.reset();  // refused, so it can't be applied later
    if (operation.persistent && answer.error->fault() == Fault::limit_exceeded) {
      const auto retry = [this, refused = operation.shared_from_this()] {
        if (!refused->ending()) advance(*refused, nullptr);
      };
      return core_.defer(retry, Clock::now() + kPauseForRoom);
    }
    return fail(operation, *answer.error);
  }
  if (operation.is_atomic()) operation.value = answer.frame->body.get<std::uint64_t>();
  operation.call.reset();
  note_control(operation, *answer.session);
  operation.stage == Stage::note ? succeed(operation) : finish_stage(operation);
}

void Transfers::succeed(TransferState& operation) {
  if (!operation.ending()) close(operation);
}

void Transfers::fail(TransferState& operation, const Error& error) {
  if (operation.ending()) return;
  operation.error.emplace(error.fault(), fmt::format("{} failed: {}", operation.title(), error.what()));
  failures_.add(operation);
  if (const std::shared_ptr<Call> pending = std::move(operation.call)) {
    operation.peer->calls.abandon(*pending);
    if (pending->kind == CallKind::atomic && pending->number != 0) owe_fence(*operation.peer);
  }
  close(operation);
}

std::vector<Transfer> Transfers::fail_all(const std::vector<std::shared_ptr<TransferState>>& operations,
                                          const Error& error) {
  for (const auto& operation : operations) fail(*operation, error);
  return {operations.begin(), operations.end()};
}

void Transfers::close(TransferState& operation) {
  operation.stage = Stage::closing;
  core_.meter.record(operation);
  if (operation.parked) stir(*operation.peer);  // which drops it from the list
  // It stays in `active_` until it is concluded, so the plain references hold.
  const bool empty =
      operation.guard.close([this, &operation] { core_.defer([this, &operation] { conclude(operation); }); });
  if (operation.error) {
    for (const auto& sub_transfer : operation.sub_transfers) sub_transfer->link->abandon(*sub_transfer);
  }
  if (empty) conclude(operation);
}

void Transfers::leave_persistent_notes(TransferState& operation) {
  auto& notes = operation.peer->persistent_notes;
  if (notes.empty() || notes.front().get() != &operation) return;
  while (!notes.empty() && notes.front()->ending()) notes.pop_front();
  if (!notes.empty()) core_.defer([this, next = notes.front()] { satisfy(*next); });
}

void Transfers::conclude(TransferState& operation) {
  const std::shared_ptr<TransferState> alive =
      operation.listed ? active_.remove(operation) : operation.shared_from_this();
  if (operation.listed) ++(operation.error ? counts_.failed : counts_.succeeded);
  operation.stage = Stage::ended;
  if (operation.persistent) leave_persistent_notes(operation);
  operation.sub_transfers.clear();
  operation.local.clear();
  operation.remote.clear();
  operation.regions.clear();
  operation.holdings.clear();
  operation.word.reset();
  operation.note.reset();
  operation.prerequisites.clear();
  operation.next_round = nullptr;
  operation.helper = {};
  operation.peer.reset();

  if (operation.state.exchange(TransferState::kEnded) == TransferState::kAwaited) os::futex_wake(&operation.state);
  for (const auto& weak : std::exchange(operation.watchers, {})) {
    if (const auto watcher = weak.lock()) watcher->ended();
  }
}

void Transfers::count(Stats& stats) const {
  stats.transfers = counts_;
  stats.transfers.active = active_.all().size();
  core_.meter.count(stats);
  for (const auto& backend : core_.backends) {
    stats.transports.try_emplace(std::string(backend->name()));
    if (const NicSet* nics = backend->nics()) nics->count(stats);
  }
}

}  // namespace crossdock
