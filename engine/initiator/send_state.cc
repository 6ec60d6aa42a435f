#include "engine/initiator/send_state.h"

#include <algorithm>
#include <utility>

#include "engine/initiator/prerequisite.h"

namespace crossdock {
namespace {

using Stage = PeerTransfer::Stage;

// A retry looks at every ticket of every suspended transfer. Past this many, retries are rationed.
constexpr std::size_t kFewTickets = 32;
// The pause between rationed retries, as a multiple of the time that the last one took.
constexpr int kRestPerRetry = 8;
// How long a persistent notification waits when the peer's queue is full.
constexpr Duration kPauseForRoom = 5ms;
// How long a waiting thread reads the control connection itself. A peer on the same host or rack replies sooner.
constexpr Duration kSpinForReply = 150us;

void check_remote(const PeerTransfer& transfer, const RemoteState& remote) {
  if (remote.peer != transfer.peer) {
    throw std::invalid_argument(
        fmt::format("one transfer can't reach both {} and {}, or use tickets that different endpoints opened",
                    transfer.peer->label(), remote.peer->label()));
  }
  if (remote.closed) throw std::invalid_argument("the remote is closed");
}

void set_control_path(PeerTransfer& transfer, std::string_view transport) {
  if (!transfer.sub_transfers.empty()) return;  // A signal's path is not the transfer's.
  transfer.clear_paths();
  transfer.add_path({transport, "control"});
}

}  // namespace

SendState::SendState(InitiatorContext& context, Pairing& pairing, SelfDelivery deliver_to_self)
    : context_(context),
      pairing_(pairing),
      peer_(pairing.peer()),
      deliver_to_self_(std::move(deliver_to_self)),
      counters_(context.counters.shard_for_new_peer()),
      active_(peer_, context.index),
      failover_(pairing, *this, counters_),
      tickets_(pairing, *this),
      routes_(pairing, *this, tickets_, failover_, counters_),
      planner_(pairing, routes_, failover_),
      deadlines_(pairing, active_, tickets_, routes_, failover_),
      inline_copier_(pairing, context.regions, active_, failover_, counters_) {}

void SendState::start(const std::shared_ptr<PeerTransfer>& transfer, GpuWorks before) {
  UnlockedWork work{.is_poster = true, .may_copy = true};
  transfer->began = transfer->posted = Clock::now();
  {
    const std::scoped_lock lock(peer_.mutex());
    active_.announce();
    check(*transfer);
    // The transfer must learn that the peer has died or restarted, and not copy into a dead one's memory.
    pairing_.check_alive();
    active_.add(transfer);
    counters_.count_start();
    if (!before.empty()) {
      ++transfer->holds;
      context_.gpu_events->hold(transfer, std::move(before));
    }
    if (transfer->persistent) {
      transfer->holds += persistent_.empty() ? 0U : 1U;
      persistent_.push_back(transfer);
    }
    if (transfer->holds > 0) return;
    transfer->stage = Stage::data;
    advance(*transfer, work);
  }
  copy_unlocked(work.copies);
  if (work.first_step) work.first_step->run_here();
  if (work.repeats) work.repeats->resend_repeats_unlocked();
}

void SendState::check(const PeerTransfer& transfer) const {
  pairing_.endpoint().require_open();
  const PeerTransfer::Request& request = transfer.request;
  context_.regions.check(request.regions, transfer.kind == PeerTransfer::Kind::read);
  for (const auto& remote : request.remotes) check_remote(transfer, *remote);
  if (request.atomic) check_remote(transfer, *request.atomic->remote);
}

void SendState::release_hold(PeerTransfer& transfer) {
  if (transfer.ending() || --transfer.holds > 0) return;
  transfer.began = Clock::now();
  next_stage(transfer);
}

void SendState::next_stage(PeerTransfer& transfer) {
  transfer.stage = static_cast<Stage>(static_cast<int>(transfer.stage) + 1);
  resume(transfer);
}

void SendState::resume(PeerTransfer& transfer) {
  transfer.waiting_since = {};
  advance(transfer);
}

void SendState::advance(PeerTransfer& transfer, bool may_copy) {
  UnlockedWork work{.may_copy = may_copy};
  advance(transfer, work);
  if (!work.copies.empty()) peer_.mutex().after_unlock([copies = std::move(work.copies)] { copy_unlocked(copies); });
}

void SendState::advance(PeerTransfer& transfer, UnlockedWork& work) {
  try {
    if (transfer.stage == Stage::data && move_data(transfer, work)) transfer.stage = Stage::atomic;
    if (transfer.stage == Stage::atomic && apply_atomic(transfer, work)) transfer.stage = Stage::notification;
    if (transfer.stage == Stage::notification && send_notification(transfer)) return close(transfer);
  } catch (const std::exception& error) {
    return fail(transfer, as_error(error));
  }
  // What this thread copies by itself waits for no peer, and so needs no deadline.
  if (work.copy_bytes > 0 && work.copy_bytes == transfer.unreported) return;
  if (transfer.waiting_since == Instant{}) transfer.waiting_since = transfer.persistent ? kNever : Clock::now();
  pairing_.watch_deadlines();
}

void SendState::suspend(PeerTransfer& transfer) {
  if (std::exchange(transfer.suspended, true)) return;
  suspended_.push_back(transfer.shared_from_this());
  suspended_tickets_ += std::max<std::size_t>(transfer.request.remotes.size(), 1);
}

bool SendState::await_owner(PeerTransfer& transfer) {
  suspend(transfer);
  transfer.set_helper(pairing_.session(), kSpinForReply);
  return false;
}

// The retry waits for the lock to be released, because the caller may be in the middle of changing a link or a route.
void SendState::resume_suspended() {
  if (suspended_.empty() || std::exchange(retry_scheduled_, true)) return;
  if (suspended_tickets_ > kFewTickets) return peer_.defer([this] { retry_suspended(); }, next_retry_);
  peer_.mutex().after_unlock([state = peer_.share(*this)] {
    const std::scoped_lock lock(state->peer_.mutex());
    state->retry_suspended();
  });
}

void SendState::retry_suspended() {
  const Instant began = Clock::now();
  retry_scheduled_ = false;
  // A page fault in a copy on the loop would stall the control connections of every peer. Any other thread may be
  // running this peer's session, which one small copy doesn't hold up for long.
  const bool may_copy = suspended_.size() == 1 && !peer_.context().loop.owns_this_thread();
  const auto refused = std::exchange(refused_, {});
  suspended_tickets_ = ended_while_suspended_ = 0;
  for (const auto& transfer : std::exchange(suspended_, {})) {
    transfer->suspended = false;
    if (!refused.empty()) fail_if_refused(*transfer, refused);
    if (!transfer->ending()) advance(*transfer, may_copy);
  }
  // When many wait and each event frees only one, a retry for every event would cost the square of their number.
  const Instant now = Clock::now();
  // The pause has a cap, because this process may have been stopped in the middle of the retry.
  const Duration rest = std::min<Duration>(kRestPerRetry * (now - began), pairing_.endpoint().settings().timeout / 8);
  next_retry_ = suspended_tickets_ > kFewTickets ? now + rest : Instant{};
}

// Every ticket is checked before a byte moves, the signal's too.
bool SendState::confirm_tickets(const PeerTransfer& transfer) {
  bool confirmed = true;
  const auto confirm = [&](const std::shared_ptr<RemoteState>& remote, Access wanted) {
    if (tickets_.confirm(remote)) {
      require_access(remote->grant.value().access, wanted);
    } else {
      confirmed = false;
    }
  };
  const PeerTransfer::Request& request = transfer.request;
  for (const auto& remote : request.remotes) {
    confirm(remote, transfer.kind == PeerTransfer::Kind::write ? Access::write : Access::read);
  }
  if (request.atomic) confirm(request.atomic->remote, transfer.is_atomic() ? Access::read_write : Access::write);
  return confirmed;
}

bool SendState::move_data(PeerTransfer& transfer, UnlockedWork& work) {
  PeerTransfer::Request& request = transfer.request;
  PeerTransfer::Rounds& rounds = transfer.rounds;
  transfer.awaits_outage = false;
  if (!confirm_tickets(transfer)) return await_owner(transfer);
  if (transfer.changes_peer() && !(failover_.fenced() && failover_.writes_settled())) {
    suspend(transfer);
    return false;
  }
  if (request.remote.nbytes() == 0) return transfer.unreported == 0 && !rounds.local_work && !rounds.next;

  const bool check_overlap = !std::exchange(rounds.overlap_checked, true) && may_overlap_itself(transfer);
  if (check_overlap && !AliasCheck(transfer).separate()) return false;
  auto repeats =
      !rounds.repeats_checked && may_repeat_target(transfer) ? std::make_unique<AliasCheck>(transfer) : nullptr;

  const SubTransfers parts = planner_.plan_data(transfer);
  if (parts.empty()) {
    suspend(transfer);
    return false;
  }
  rounds.repeats_checked = true;
  request.local.clear();
  request.remote.clear();
  post(transfer, parts, work);

  // One thread's own copy goes in order, so the last value of a repeated byte wins by itself.
  if (!repeats || (work.copies.size() == 1 && work.copy_bytes == transfer.nbytes())) return false;
  rounds.local_work = true;
  if (work.is_poster) {
    work.repeats = std::move(repeats);
  } else {
    repeats->resend_repeats();
  }
  return false;
}

bool SendState::apply_atomic(PeerTransfer& transfer, UnlockedWork& work) {
  if (!transfer.request.atomic) return true;
  const PeerTransfer::AtomicOp& operation = *transfer.request.atomic;
  if (!tickets_.confirm(operation.remote)) return await_owner(transfer);
  const std::optional<std::shared_ptr<const SubTransfer>> direct = planner_.plan_atomic(transfer);
  if (!direct) {
    suspend(transfer);
  } else if (*direct) {
    post(transfer, SubTransfers(*direct), work);
    return transfer.unreported == 0;
  } else {
    const AtomicCall arguments{pairing_.prove(operation.remote->ticket.credential), operation.offset, operation.atomic,
                               !transfer.is_atomic()};
    call(transfer, CallKind::atomic, arguments.encode());
  }
  return false;
}

bool SendState::send_notification(PeerTransfer& transfer) {
  std::optional<std::string>& payload = transfer.request.notification;
  if (!payload) return true;
  const LocalEndpoint& endpoint = pairing_.endpoint();
  if (peer_.incarnation() == endpoint.incarnation() && !transfer.persistent) {
    // An endpoint's notifications to itself need no connection, which its transports may not even allow.
    set_control_path(transfer, endpoint.backends().use_local_sockets() ? "shm" : "tcp");
    deliver_to_self_(*payload);
    return true;
  }
  call(transfer, CallKind::notify, transfer.persistent ? *payload : std::move(*payload));
  return false;
}

void SendState::post(PeerTransfer& transfer, const SubTransfers& parts, UnlockedWork& work) {
  const bool is_first = transfer.sub_transfers.empty();
  for (const auto& part : parts) transfer.sub_transfers.push_back(part);
  for (const auto& part : parts) {
    // A signal's path is not the transfer's.
    if (is_first || part->action != Action::atomic) transfer.add_path({part->link->transport(), part->link->path()});
    Posted posted = part->link->post(part, work.may_copy && transfer.nbytes() <= kInlineBytes);
    if (posted.old_word) {
      if (transfer.is_atomic()) transfer.set_value(*posted.old_word);
      continue;
    }
    transfer.unreported += part->unreported = part->nbytes();
    if (posted.copy_now) {
      work.copies.push_back(part);
      work.copy_bytes += part->nbytes();
    } else if (posted.start_here && work.is_poster && parts.size() == 1) {
      work.first_step = posted.task;
    } else if (posted.task) {
      posted.task->wake();
    }
    transfer.set_helper(std::move(posted.task), posted.spin);
  }
}

void SendState::copy_unlocked(const SubTransfers& parts) {
  for (const auto& part : parts) {
    bool copied = false;
    try {
      copied = part->link->copy_now(*part);
    } catch (const std::exception& error) {
      report_failed(*part, error);
    }
    if (copied) report_completed(*part, part->nbytes());
  }
}

void SendState::end_round(PeerTransfer& transfer) {
  if (transfer.ending() || transfer.unreported > 0 || transfer.request.remote.nbytes() > 0) return;
  if (transfer.rounds.local_work) {
    transfer.waiting_since = kNever;
  } else if (transfer.rounds.next) {
    std::exchange(transfer.rounds.next, nullptr)(transfer);
  } else {
    next_stage(transfer);
  }
}

void SendState::call(PeerTransfer& transfer, CallKind kind, std::string body) {
  // The transfer stays active, and so alive, until it has abandoned the call.
  transfer.call = pairing_.client().call(kind, std::move(body),
                                         [this, &transfer](const RpcReply& reply) { on_reply(transfer, reply); });
  transfer.call->persistent = transfer.persistent;
  const std::shared_ptr<Session>& session = pairing_.client().session_for(kind);
  if (session) set_control_path(transfer, session->transport());
  transfer.set_helper(session, kSpinForReply);
}

void SendState::on_reply(PeerTransfer& transfer, const RpcReply& reply) {
  if (reply.error) {
    if (reply.from_peer()) transfer.call.reset();  // The peer has refused the call, so it can't apply it later.
    if (!transfer.persistent || reply.error->fault() != Fault::limit_exceeded) return fail(transfer, *reply.error);
    const auto retry = [this, refused = transfer.shared_from_this()] {
      if (!refused->ending()) advance(*refused);
    };
    return peer_.defer(retry, Clock::now() + kPauseForRoom);
  }
  if (transfer.is_atomic()) transfer.set_value(reply.frame->body.get<std::uint64_t>());
  transfer.call.reset();
  set_control_path(transfer, reply.transport);
  transfer.stage == Stage::notification ? close(transfer) : next_stage(transfer);
}

void SendState::fail(PeerTransfer& transfer, const Error& error) {
  if (transfer.ending()) return;
  transfer.set_error(error);
  context_.failures.add(transfer);
  if (const std::shared_ptr<RpcCall> pending = std::move(transfer.call)) {
    pairing_.client().abandon(*pending);
    if (pending->kind == CallKind::atomic && pending->was_sent()) failover_.owe_fence();
  }
  close(transfer);
}

// The next retry fails them, so that many refusals cost one pass over the transfers.
void SendState::fail_waiting_for(const std::shared_ptr<RemoteState>& remote, const Error& error) {
  if (!suspended_.empty()) refused_.insert_or_assign(remote, Refusal{error, Clock::now()});
  resume_suspended();
}

void SendState::fail_if_refused(PeerTransfer& transfer, const Refusals& refused) {
  // Failing the transfer drops its own list of tickets.
  RemoteSpan::Sources remotes = transfer.request.remotes;
  if (transfer.request.atomic) remotes.push_back(transfer.request.atomic->remote);
  for (const auto& remote : remotes) {
    const auto found = refused.find(remote);
    // A transfer that began after the refusal has asked the owner again.
    if (found != refused.end() && transfer.began <= found->second.time) return fail(transfer, found->second.error);
  }
}

// The outcome is known now. The transfer ends once every thread has left its guard.
void SendState::close(PeerTransfer& transfer) {
  transfer.stage = Stage::closing;
  // A retry drops it from the list, but visits all the others, so that waits until half of them have ended.
  if (transfer.suspended && 2 * ++ended_while_suspended_ >= suspended_.size()) resume_suspended();
  // It stays in `active_` until it is concluded, so the plain references hold.
  const bool empty =
      transfer.guard.close([this, &transfer] { peer_.defer([this, &transfer] { conclude(transfer); }); });
  if (transfer.error()) {
    for (const auto& part : transfer.sub_transfers) part->link->abandon(*part);
  }
  if (empty) conclude(transfer);
}

void SendState::conclude(PeerTransfer& transfer) {
  const std::shared_ptr<PeerTransfer> alive = active_.remove(transfer);
  counters_.count_end(transfer);
  if (transfer.persistent) release_next_persistent(transfer);
  TransferState::Watchers watchers = transfer.finish();
  if (watchers.empty()) return;
  Prerequisite::release_for_same_peer(transfer, watchers);
  if (!watchers.empty()) peer_.mutex().after_unlock([told = std::move(watchers)] { PeerTransfer::tell(told); });
}

void SendState::release_next_persistent(const PeerTransfer& ended) {
  if (persistent_.empty() || persistent_.front().get() != &ended) return;
  while (!persistent_.empty() && persistent_.front()->ending()) persistent_.pop_front();
  if (!persistent_.empty()) peer_.defer([this, next = persistent_.front()] { release_hold(*next); });
}

void SendState::on_drain(const IncomingCall& call, const DrainCall& arguments) {
  const auto drained = tickets_.drain(arguments.ticket, arguments.owner_is_closing);
  pairing_.server().reply_when(call, [this, drained]() -> std::optional<std::string> {
    // What a failed rail carried may still be in the network, until the owner has closed its end.
    return drained() && failover_.fenced() ? std::optional("") : std::nullopt;
  });
}

// The links hand their bytes back first, before those can meet a ticket whose count is cut off.
void SendState::on_session_lost() {
  failover_.on_session_lost();
  tickets_.drop_grants();
  routes_.clear();
}

void SendState::on_peer_lost(const Error& error) {
  for (const auto& transfer : PeerTransfers(active_.all().begin(), active_.all().end())) fail(*transfer, error);
  failover_.interrupt_links(false);
}

void SendState::add_stats(Stats& stats) const {
  for (const auto& [factory, link] : failover_.links()) stats.connections += link->connections();
  stats.mappings += routes_.import_count();
}

void SendState::clear() {
  tickets_.drop_grants();
  routes_.clear();
  suspended_.clear();
  refused_.clear();
  persistent_.clear();
  failover_.clear();
}

}  // namespace crossdock
