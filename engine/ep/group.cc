// The life of an ExpertGroup: joining its peers, reporting on itself, leaving and closing.

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "crossdock/interrupt.h"
#include "engine/device/gpu.h"
#include "engine/ep/agreement.h"
#include "engine/ep/checks.h"
#include "engine/ep/failure_message.h"
#include "engine/ep/group_impl.h"
#include "engine/ep/roll_call.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

// How long `close` waits for the peers in two cases where the full timeout would only delay the user.
constexpr Duration kCloseAfterInterrupt = 200ms;
constexpr Duration kCloseWithStuckRank = 1500ms;

/// Ranks that share a GPU divide its SMs, so that all their kernels can be resident at once.
unsigned sms_for(const GroupOptions& options, int ranks_on_gpu) {
  if (!options.place.on_gpu()) return 0;
  const int share = std::max(gpu().devices()[static_cast<std::size_t>(options.place.device)].sms / ranks_on_gpu, 1);
  return static_cast<unsigned>(std::min<std::int64_t>(share, options.max_sms.value_or(share)));
}

}  // namespace

ExpertGroup::Impl::~Impl() {
  if (proxy && !lock.was_interrupted()) proxy->finish([] {});
  proxy.reset();
  lender.reset();
  membership.reset();
  if (endpoint) close_endpoint(lock.was_interrupted() || lock.is_closed() ? kCloseAfterInterrupt : endpoint->timeout());
}

// A closed endpoint says as much as the announcements do, so it need not wait for them.
void ExpertGroup::Impl::close_endpoint(Duration timeout) {
  for (const Transfer& announcement : close_announcements) announcement.cancel();
  close_announcements.clear();
  endpoint->close_regardless(timeout);
}

void ExpertGroup::Impl::join(const AllGather& users_all_gather, std::optional<Membership::Survivors> survivors) {
  lock.set_interrupted(false);
  // `exchange` catches any error and reports it to the other ranks, which means waiting for them. An interruption must
  // not wait, so it is kept here and thrown again in place of that all-gather.
  std::exception_ptr interruption;
  const Poll poll = [&] {
    try {
      lock.poll_signals();
      lock.cancel_if_closing();
    } catch (...) {
      interruption = std::current_exception();
      throw;
    }
  };
  const AllGather all_gather = [&](const std::string& ours) {
    if (interruption) std::rethrow_exception(interruption);
    lock.cancel_if_closing();
    std::vector<std::string> all;
    lock.run_handlers([&] { all = users_all_gather(ours); });
    lock.cancel_if_closing();
    return all;
  };

  agree_on_options(options, all_gather);
  auto fresh = std::make_unique<Membership>(endpoint, options, all_gather, poll, std::move(survivors));
  exchange(all_gather, options.rank, [&] {
    const std::vector<int>& fresh_nodes = fresh->layout->topology().nodes();
    const bool fresh_host_relay = fresh->layout->shape().host_relay;
    // With masks, a call's iterations are the same with either kind of relay.
    if (!runner || nodes != fresh_nodes || (host_relay != fresh_host_relay && !options.mask_failures)) {
      runner = std::make_unique<Runner>(
          *endpoint, options.place, sms_for(options, fresh->ranks_on_this_gpu), [this] { poll_in_call(); },
          [this] {
            if (proxy) proxy->wake();
          });
    }
    nodes = fresh_nodes;
    host_relay = fresh_host_relay;
    runner->reset(*fresh->initial_state());
    return "";
  });
  membership = std::move(fresh);
  mailbox = &membership->own_mailbox();
  arena = static_cast<char*>(membership->arena->memory().data);
  proxy = std::make_unique<Proxy>(*endpoint, *membership);
  contacts.resize(options.mask_failures ? nodes.size() : 0);
  for (std::size_t rank = 0; rank < contacts.size(); ++rank) {
    const std::optional<Remote>& theirs = membership->peers[rank].mailbox;
    if (theirs && std::cmp_not_equal(rank, options.rank)) contacts[rank] = peer_of(*theirs);
  }
  std::erase_if(retired, [](const RetiredMemory& memory) { return memory.free_if_fenced(); });
}

void ExpertGroup::Impl::rejoin(const AllGather& all_gather, std::optional<Membership::Survivors> survivors) {
  try {
    join(all_gather, std::move(survivors));
  } catch (...) {
    runner->stop();  // The state that graphs use may point at the memory of the failed membership.
    throw;
  }
}

void ExpertGroup::Impl::leave() {
  if (!membership) return;
  slots = {};
  ++departures;
  masked_at_departure = masked_ranks();
  // An interruption ends the wait for the proxy, but the rest must still be done.
  std::exception_ptr interruption;
  try {
    if (!lock.was_interrupted()) proxy->finish([this] { lock.poll_signals(); });
  } catch (...) {
    interruption = std::current_exception();
  }
  proxy.reset();
  if (lender) std::ranges::move(std::exchange(lender, nullptr)->stop(), std::back_inserter(membership->tickets));
  in_place_combines = 0;
  const Duration timeout = endpoint->timeout();
  retired.emplace_back(*membership, has_stuck_rank() ? std::min(kCloseWithStuckRank, timeout) : timeout);
  const std::unique_ptr<Membership> left = std::move(membership);
  left->channels.reset();
  runner->stop();
  retired.back().revoke(*endpoint);
  if (interruption) std::rethrow_exception(interruption);
}

void ExpertGroup::Impl::interrupt() {
  lock.set_interrupted(true);
  if (!membership) return;
  // A kernel that is waiting polls this word. A new kernel could not end that wait, since it would queue behind it.
  u64 none = 0;
  std::atomic_ref(mailbox->peer_failure)
      .compare_exchange_strong(none, Failure{Failure::Cause::abandoned, options.rank, options.rank}.pack());
  if (!on_gpu()) control({ControlCall::Action::abandon}, nullptr);
}

void ExpertGroup::Impl::poll_in_call() {
  try {
    lock.poll_signals();
    lock.cancel_if_closing();
  } catch (...) {
    interrupt();
    throw;
  }
}

bool ExpertGroup::Impl::has_stuck_rank() const {
  const u64 failure = std::atomic_ref(mailbox->failure).load();
  const Failure::Cause cause = Failure::unpack(failure).cause;
  if (failure != 0 && (cause == Failure::Cause::silent || cause == Failure::Cause::late)) return true;
  return !masked_ranks().empty();
}

std::vector<int> ExpertGroup::Impl::masked_ranks() const {
  if (!membership) return masked_at_departure;
  std::vector<int> masked;
  for (int rank = 0; rank < layout().shape().ranks; ++rank) {
    if (std::atomic_ref(mailbox->masked[rank]).load() != 0) masked.push_back(rank);
  }
  return masked;
}

Membership& ExpertGroup::Impl::require_membership() const {
  if (membership) return *membership;
  lock.require_open();
  throw std::invalid_argument("this rank has left the group: close it, or call rejoin() on every rank");
}

void ExpertGroup::Impl::check() const {
  const Shape& shape = layout().shape();
  if (const u64 word = std::atomic_ref(mailbox->failure).load()) {
    const Failure failure = Failure::unpack(word);
    throw error_for(failure, shape, options.num_experts, proxy->transfer_error(failure.rank));
  }
}

ExpertGroup::ExpertGroup(GroupOptions options, const AllGather& all_gather) {
  if (!options.endpoint.name) options.endpoint.name = fmt::format("rank {}", options.rank);
  impl_ = std::make_unique<Impl>(std::move(options));
  impl_->join(all_gather);
}

ExpertGroup::~ExpertGroup() {
  // A forked child has none of the group's threads, so the destructors would wait for ever to join them.
  if (impl_->lock.is_forked_child()) static_cast<void>(impl_.release());  // NOLINT(bugprone-unused-return-value)
}

void ExpertGroup::check() const {
  const auto guard = impl_->lock.acquire();
  impl_->check();
}

GroupInfo ExpertGroup::info() const {
  const auto guard = impl_->lock.acquire();
  const BufferLayout& layout = impl_->layout();
  const std::optional<Region>& relay = impl_->membership->relay;
  return {.nodes = impl_->nodes,
          .masked = impl_->masked_ranks(),
          .sms = impl_->runner->sms(),
          .buffer_bytes = layout.buffer_bytes(impl_->options.rank) + layout.pool_bytes(),
          .relay = relay ? std::optional(relay->place()) : std::nullopt,
          .in_place_combines = impl_->in_place_combines,
          .proxy = impl_->proxy->stats(),
          .pool_bytes = layout.pool_bytes(),
          .segment_bytes = layout.segment_bytes(),
          .may_stream = layout.may_stream(),
          .in_flight = !std::ranges::all_of(impl_->slots, &CallSlot::is_free)};
}

Stats ExpertGroup::stats() const { return impl_->endpoint->stats(); }

Duration ExpertGroup::timeout() const { return impl_->endpoint->timeout(); }

bool ExpertGroup::in_signal_handler() const { return impl_->lock.in_signal_handler(); }

bool ExpertGroup::is_close_pending() const { return impl_->lock.is_close_pending(); }

void ExpertGroup::interrupt() {
  if (impl_->lock.is_forked_child()) return;
  const auto guard = impl_->lock.acquire(Duration::zero());
  impl_->interrupt();
}

void ExpertGroup::rejoin(const GroupOptions& options, const AllGather& all_gather) {
  const auto guard = impl_->lock.acquire();
  impl_->lock.require_open();
  impl_->lock.require_outside_handler();
  impl_->leave();
  impl_->lock.set_close_pending(false);
  impl_->options.num_experts = options.num_experts;
  impl_->options.hidden = options.hidden;
  impl_->options.row_bytes = options.row_bytes;
  impl_->options.max_tokens = options.max_tokens;
  impl_->options.slab_tokens = options.slab_tokens;
  impl_->options.pool_bytes = options.pool_bytes;
  impl_->options.late_timeout = options.late_timeout;
  impl_->rejoin(all_gather);
}

void ExpertGroup::regroup(const std::vector<int>& masked) {
  Impl& self = *impl_;
  const auto guard = self.lock.acquire();
  self.lock.require_open();
  self.lock.require_outside_handler();
  if (!self.options.mask_failures) throw std::invalid_argument("the group was made without mask_failures");
  std::vector<bool> may_be_left_out(self.nodes.size());
  const std::vector<int> applied = self.masked_ranks();
  for (const std::vector<int>& ranks : {masked, applied}) {
    for (const int rank : ranks) {
      require_within("rank", rank, 0, std::ssize(self.nodes) - 1);
      may_be_left_out[static_cast<std::size_t>(rank)] = true;
    }
  }
  // A rank that knows of a fault leaves first. That ends the wait of any peer which is a step ahead of it.
  if (!applied.empty() || (self.membership && std::atomic_ref(self.mailbox->failure).load() != 0)) self.leave();
  self.lock.set_close_pending(false);

  RollCall roll_call(*self.endpoint, self.contacts, self.options.rank);
  const Duration patience = std::max(timeout(), self.options.late_timeout.value_or(Duration::zero()));
  RollCall::Roster roster = roll_call.take(may_be_left_out, !self.membership, patience, [&] { self.poll_in_call(); });
  if (!roster.restart) return;
  self.leave();
  const Poll poll_in_all_gather = [&] {
    InterruptScope::check();
    self.lock.cancel_if_closing();
  };
  self.rejoin([&](const std::string& ours) { return roll_call.all_gather(ours, poll_in_all_gather); },
              {{std::move(roster.absent), self.nodes}});
}

std::int64_t ExpertGroup::departures() const {
  const auto guard = impl_->lock.acquire();
  return impl_->departures;
}

void ExpertGroup::leave() {
  if (impl_->lock.is_forked_child()) return;
  const auto guard = impl_->lock.acquire(timeout());
  if (in_signal_handler()) {
    impl_->lock.set_close_pending(true);
  } else {
    impl_->leave();
  }
}

bool ExpertGroup::close() {
  GroupLock& lock = impl_->lock;
  if (lock.is_forked_child()) return true;
  const auto guard = lock.acquire(timeout());
  const bool is_first_close = !lock.is_closed();
  lock.mark_closed();
  leave();
  if (in_signal_handler()) return false;
  if (!impl_->contacts.empty())
    impl_->close_announcements = RollCall::announce_close(*impl_->endpoint, std::exchange(impl_->contacts, {}));
  const Instant began = Clock::now();
  for (RetiredMemory& memory : impl_->retired) {
    memory.revoke(*impl_->endpoint);
    const Duration limit = is_first_close && !lock.was_interrupted() ? memory.close_timeout() : kCloseAfterInterrupt;
    if (!memory.wait_until(began + limit, [&] { lock.poll_signals(); })) return false;
  }
  impl_->close_endpoint(lock.was_interrupted() ? kCloseAfterInterrupt : timeout());
  impl_->retired.clear();
  return true;
}

}  // namespace crossdock::ep
