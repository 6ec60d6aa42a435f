#include "engine/core/transfers.h"

#include <stdexcept>

#include "engine/core/core.h"
#include "engine/core/fences.h"
#include "engine/core/plan.h"
#include "engine/core/rails/nics.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

using Stage = Operation::Stage;
using Kind = Operation::Kind;

constexpr std::size_t kFewParked = 32;
constexpr int kRestPerPass = 8;
constexpr Duration kPauseForRoom = 5ms;

void check_holding(const Operation& operation, const Holding& holding) {
  if (holding.peer != operation.peer) {
    throw std::invalid_argument(cat("one transfer can't reach both ", operation.peer->label(), " and ",
                                    holding.peer->label(), ", or use tickets that different endpoints opened"));
  }
  if (holding.closed) throw std::invalid_argument("the remote is closed");
}

void note_way(Operation& operation, std::string_view transport, std::string_view path) {
  const std::pair way(transport, path);
  if (std::ranges::count(operation.ways, way) == 0) operation.ways.push_back(way);
}

void note_control(Operation& operation, const Session& session) {
  if (operation.ways.empty()) note_way(operation, session.acquaintance().local ? "shm" : "tcp", "control");
}

}  // namespace

Transfers::Transfers(Core& core) : core_(core), readiness_(std::make_shared<Readiness>(core.workers)) {}

Transfer Transfers::start(std::shared_ptr<Operation> operation, GpuWorks before) {
  Poster poster;
  auto lock = core_.enter();
  begin(operation, std::move(before), poster);
  for (const auto& leg : poster.copies) copy_now(lock, *leg);
  const std::shared_ptr<os::Task> task =
      std::exchange(operation->helper.start_here, false) ? operation->helper.task : nullptr;
  lock.unlock();
  if (task) task->run_here();
  if (poster.repeats) poster.repeats->resend_repeats_unlocked();
  return Transfer(std::move(operation), true);
}

void Transfers::begin(const std::shared_ptr<Operation>& operation, GpuWorks before, Poster& poster) {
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
void Transfers::copy_now(std::unique_lock<std::mutex>& lock, const Leg& leg) {
  if (leg.operation->ending()) return;
  bool copied = false;
  lock.unlock();
  try {
    copied = leg.link->copy_now(leg);
  } catch (const std::exception& error) {
    leg.report_failure(error);
  }
  lock.lock();
  if (copied) moved(leg, leg.nbytes());
}

void Transfers::satisfy(Operation& operation) {
  if (operation.ending() || --operation.holds > 0) return;
  operation.began = Clock::now();
  finish_stage(operation);
}

void Transfers::finish_stage(Operation& operation) {
  operation.stage = static_cast<Stage>(static_cast<int>(operation.stage) + 1);
  resume(operation);
}

void Transfers::advance(Operation& operation, Poster* poster) {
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

bool Transfers::park(Operation& operation) {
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

bool Transfers::move_data(Operation& operation, Poster* poster) {
  // Every ticket is checked before a byte moves, the signal's too.
  operation.awaits_outage = false;
  bool confirmed = true;
  const auto confirm = [&](const std::shared_ptr<Holding>& holding, Access wanted) {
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
  Legs legs = plan_data(operation);
  if (legs.empty()) return park(operation);
  operation.repeats_checked = true;
  operation.local.clear();
  operation.remote.clear();
  post(operation, std::move(legs), poster);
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

bool Transfers::apply_word(Operation& operation, Poster* poster) {
  if (!operation.word) return true;
  const Operation::Word& word = *operation.word;
  if (!core_.router.confirm(word.holding)) return park(operation);
  const std::optional<std::shared_ptr<const Leg>> leg = plan_word(operation, word);
  if (!leg) return park(operation);
  if (*leg) return post(operation, Legs(*leg), poster);
  Writer out;
  out.put(word.holding->ticket.credential).put(word.offset).put(word.atomic).flag(!operation.is_atomic());
  return call(operation, CallKind::atomic, out.take());
}

bool Transfers::send_note(Operation& operation) {
  if (!operation.note) return true;
  if (operation.peer->incarnation == core_.incarnation && !operation.persistent) {
    // An endpoint's notifications to itself need no connection, which its transports may not even allow.
    if (operation.ways.empty()) note_way(operation, core_.uses_local_sockets ? "shm" : "tcp", "control");
    core_.inbox.deliver(operation.peer, *operation.note);
    return true;
  }
  return call(operation, CallKind::note, operation.persistent ? *operation.note : std::move(*operation.note));
}

bool Transfers::post(Operation& operation, Legs legs, Poster* poster) {
  const std::size_t first = operation.legs.size();
  if (first == 0) {
    operation.legs = std::move(legs);
  } else {
    for (const auto& leg : legs) operation.legs.push_back(leg);
  }
  for (const auto& leg : std::span(operation.legs.begin() + first, operation.legs.end())) {
    if (first == 0 || leg->action != Action::atomic) note_way(operation, leg->link->transport(), leg->link->path());
    Posted posted = leg->link->post(leg, poster && operation.nbytes <= kInlineBytes);
    if (posted.result) {
      if (operation.is_atomic()) operation.value = posted.result;
      continue;
    }
    operation.unmoved += leg->unmoved = leg->nbytes();
    if (posted.copy_now && poster) {
      poster->copies.push_back(leg);
      poster->bytes += leg->nbytes();
      continue;
    }
    posted.start_here &= poster && operation.legs.size() == first + 1;
    if (posted.task && !posted.start_here) posted.task->wake();
    operation.helper = std::move(posted);
  }
  return operation.unmoved == 0;
}

void Transfers::moved(const Leg& leg, std::uint64_t bytes, std::uint64_t old_word) {
  Operation& operation = *leg.operation;
  if (operation.ending()) return;
  if (operation.is_atomic()) operation.value = old_word;
  operation.unmoved -= bytes;
  leg.unmoved -= bytes;
  end_round(operation);
}

void Transfers::end_round(Operation& operation) {
  if (operation.ending() || operation.unmoved > 0 || operation.remote.nbytes() > 0) return;
  if (operation.local_work) {
    operation.since = kNever;
  } else if (operation.next_round) {
    std::exchange(operation.next_round, nullptr)(operation);
  } else {
    finish_stage(operation);
  }
}

void Transfers::resume(Operation& operation) {
  operation.since = {};
  advance(operation, nullptr);
}

void Transfers::strand(const Leg& leg, std::uint64_t offset, std::uint64_t length, Instant last_progress) {
  Operation& operation = *leg.operation;
  if (operation.ending()) return;
  operation.since = std::max(operation.since, last_progress);
  operation.local.append_slice(leg.local, offset, length);
  operation.remote.append_slice(leg.remote, offset, length);
  operation.unmoved -= length;
  leg.unmoved -= length;
  leg.stranded += length;
  operation.ways.clear();
  for (const auto& used : operation.legs) {
    if (used->stranded < used->nbytes()) note_way(operation, used->link->transport(), used->link->path());
  }
  park(operation);
  stir(*operation.peer);
}

bool Transfers::call(Operation& operation, CallKind kind, std::string body) {
  if (operation.peer->session) note_control(operation, *operation.peer->session);
  // The operation is active, and so alive, until it abandons the call.
  operation.call = operation.peer->calls.call(
      kind, std::move(body), [this, &operation](const Answer& answer) { on_answer(operation, answer); });
  operation.call->persistent = operation.persistent;
  return false;
}

void Transfers::on_answer(Operation& operation, const Answer& answer) {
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

void Transfers::succeed(Operation& operation) {
  if (!operation.ending()) close(operation);
}

void Transfers::fail(Operation& operation, const Error& error) {
  if (operation.ending()) return;
  operation.error.emplace(error.fault(), cat(operation.title(), " failed: ", error.what()));
  failures_.add(operation);
  if (const std::shared_ptr<Call> pending = std::move(operation.call)) {
    operation.peer->calls.abandon(*pending);
    if (pending->kind == CallKind::atomic && pending->number != 0) owe_fence(*operation.peer);
  }
  close(operation);
}

std::vector<Transfer> Transfers::fail_all(const std::vector<std::shared_ptr<Operation>>& operations,
                                          const Error& error) {
  for (const auto& operation : operations) fail(*operation, error);
  return {operations.begin(), operations.end()};
}

void Transfers::close(Operation& operation) {
  operation.stage = Stage::closing;
  core_.meter.record(operation);
  if (operation.parked) stir(*operation.peer);  // which drops it from the list
  // It stays in `active_` until it is concluded, so the plain references hold.
  const bool empty =
      operation.gate.close([this, &operation] { core_.defer([this, &operation] { conclude(operation); }); });
  if (operation.error) {
    for (const auto& leg : operation.legs) leg->link->abandon(*leg);
  }
  if (empty) conclude(operation);
}

void Transfers::leave_persistent_notes(Operation& operation) {
  auto& notes = operation.peer->persistent_notes;
  if (notes.empty() || notes.front().get() != &operation) return;
  while (!notes.empty() && notes.front()->ending()) notes.pop_front();
  if (!notes.empty()) core_.defer([this, next = notes.front()] { satisfy(*next); });
}

void Transfers::conclude(Operation& operation) {
  const std::shared_ptr<Operation> alive = operation.listed ? active_.remove(operation) : operation.shared_from_this();
  if (operation.listed) ++(operation.error ? counts_.failed : counts_.succeeded);
  operation.stage = Stage::ended;
  if (operation.persistent) leave_persistent_notes(operation);
  operation.legs.clear();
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

  if (operation.state.exchange(Operation::kEnded) == Operation::kAwaited) os::futex_wake(&operation.state);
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
    if (const Nics* nics = backend->nics()) nics->count(stats);
  }
}

}  // namespace crossdock
