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

Transfer Transfers::start(const std::shared_ptr<Operation>& operation, GpuWorks before) {
  std::shared_ptr<os::Task> task;
  {
    const auto lock = core_.enter();
    if (operation->peer->core.get() != &core_) throw std::invalid_argument("the peer is another endpoint's");
    check_regions(core_, operation->regions, operation->kind == Kind::read);
    for (const auto& holding : operation->holdings) check_holding(*operation, *holding);
    if (operation->word) check_holding(*operation, *operation->word->holding);
    // So that it learns whether the peer has died or restarted, and doesn't copy into a dead one's memory.
    core_.connections.check_pulse(operation->peer);

    ++counts_.started;
    operation->listed = active_.insert(active_.end(), operation);
    if (!before.empty()) {
      ++operation->holds;
      readiness_->hold(operation, std::move(before));
    }
    if (operation->holds == 0) {
      operation->stage = Stage::data;
      operation->began = Clock::now();
      advance(*operation, true);
    }
    if (std::exchange(operation->helper.start_here, false)) task = operation->helper.task;
  }
  if (task) task->run_here();
  return Transfer(operation);
}

void Transfers::satisfy(Operation& operation) {
  if (operation.ending() || --operation.holds > 0) return;
  operation.began = Clock::now();
  finish_stage(operation);
}

void Transfers::finish_stage(Operation& operation) {
  operation.stage = static_cast<Stage>(static_cast<int>(operation.stage) + 1);
  operation.since = {};
  advance(operation, false);
}

void Transfers::advance(Operation& operation, bool by_poster) {
  try {
    if (operation.stage == Stage::data && move_data(operation, by_poster)) operation.stage = Stage::word;
    if (operation.stage == Stage::word && apply_word(operation, by_poster)) operation.stage = Stage::note;
    if (operation.stage == Stage::note && send_note(operation)) return succeed(operation);
  } catch (const std::exception& error) {
    return fail(operation, as_error(error));
  }
  if (operation.since == Instant{}) operation.since = Clock::now();
  core_.deadlines.watch();
}

bool Transfers::park(Operation& operation) {
  if (!std::exchange(operation.parked, true)) operation.peer->parked.push_back(operation.shared_from_this());
  return false;
}

void Transfers::stir(PeerState& peer) {
  if (peer.parked.empty() || std::exchange(peer.stirred, true)) return;
  core_.defer([this, stirred = peer.shared_from_this()] {
    stirred->stirred = false;
    for (const auto& operation : std::exchange(stirred->parked, {})) {
      operation->parked = false;
      if (!operation->ending()) advance(*operation, false);
    }
  });
}

bool Transfers::move_data(Operation& operation, bool by_poster) {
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
  if (operation.remote.nbytes() == 0) return operation.unmoved == 0;

  Legs legs = plan_data(operation);
  if (legs.empty()) return park(operation);
  operation.local.clear();
  operation.remote.clear();
  return post(operation, std::move(legs), by_poster);
}

bool Transfers::apply_word(Operation& operation, bool by_poster) {
  if (!operation.word) return true;
  const Operation::Word& word = *operation.word;
  if (!core_.router.confirm(word.holding)) return park(operation);
  const std::optional<std::shared_ptr<const Leg>> leg = plan_word(operation, word);
  if (!leg) return park(operation);
  if (*leg) return post(operation, Legs(*leg), by_poster);
  Writer out;
  out.put(word.holding->ticket.credential).put(word.offset).put(word.atomic).flag(!operation.is_atomic());
  return call(operation, CallKind::atomic, out.take());
}

bool Transfers::send_note(Operation& operation) {
  return !operation.note || call(operation, CallKind::note, std::move(*operation.note));
}

bool Transfers::post(Operation& operation, Legs legs, bool by_poster) {
  const std::size_t first = operation.legs.size();
  if (first == 0) {
    operation.legs = std::move(legs);
  } else {
    for (const auto& leg : legs) operation.legs.push_back(leg);
  }
  for (const auto& leg : std::span(operation.legs.begin() + first, operation.legs.end())) {
    if (first == 0 || leg->action != Action::atomic) note_way(operation, leg->link->transport(), leg->link->path());
    Posted posted = leg->link->post(leg, by_poster && operation.nbytes <= kInlineBytes);
    if (posted.result) {
      if (operation.is_atomic()) operation.value = posted.result;
      continue;
    }
    operation.unmoved += leg->unmoved = leg->nbytes();
    posted.start_here &= by_poster && operation.legs.size() == first + 1;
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
  if (operation.unmoved == 0 && operation.remote.nbytes() == 0) finish_stage(operation);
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
  return false;
}

void Transfers::on_answer(Operation& operation, const Answer& answer) {
  if (answer.error) {
    if (answer.session) operation.call.reset();  // refused, so it can't be applied later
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
  if (const std::shared_ptr<Call> pending = std::move(operation.call)) {
    operation.peer->calls.abandon(*pending);
    if (pending->kind == CallKind::atomic && pending->number != 0) owe_fence(*operation.peer);
  }
  close(operation);
}

std::vector<Transfer> Transfers::fail_if(const std::function<bool(const Operation&)>& chosen, const Error& error) {
  std::vector<std::shared_ptr<Operation>> operations;
  std::ranges::copy_if(active_, std::back_inserter(operations), [&](const auto& active) { return chosen(*active); });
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

void Transfers::conclude(Operation& operation) {
  const std::shared_ptr<Operation> alive = operation.shared_from_this();
  if (operation.listed) {
    active_.erase(*operation.listed);
    ++(operation.error ? counts_.failed : counts_.succeeded);
  }
  operation.stage = Stage::ended;
  operation.legs.clear();
  operation.local.clear();
  operation.remote.clear();
  operation.regions.clear();
  operation.holdings.clear();
  operation.word.reset();
  operation.note.reset();
  operation.prerequisites.clear();
  operation.helper = {};
  operation.peer.reset();

  if (operation.state.exchange(Operation::kEnded) == Operation::kAwaited) os::futex_wake(&operation.state);
  for (const auto& weak : std::exchange(operation.watchers, {})) {
    if (const auto watcher = weak.lock()) watcher->ended();
  }
}

void Transfers::count(Stats& stats) const {
  stats.transfers = counts_;
  stats.transfers.active = active_.size();
  core_.meter.count(stats);
  for (const auto& backend : core_.backends) {
    stats.transports.try_emplace(std::string(backend->name()));
    if (const Nics* nics = backend->nics()) nics->count(stats);
  }
}

}  // namespace crossdock
