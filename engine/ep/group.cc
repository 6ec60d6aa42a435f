// The life of an ExpertGroup: joining its peers, reporting on itself, leaving and closing.

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "engine/device/gpu.h"
#include "engine/ep/agreement.h"
#include "engine/ep/failure_message.h"
#include "engine/ep/group_impl.h"
#include "engine/ep/prepare.h"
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
  membership.reset();
  if (endpoint)
    endpoint->close_regardless(lock.was_interrupted() || lock.is_closed() ? kCloseAfterInterrupt : endpoint->timeout());
}

void ExpertGroup::Impl::join(const AllGather& users_all_gather) {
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
  auto fresh = std::make_unique<Membership>(endpoint, options, all_gather, poll);
  exchange(all_gather, options.rank, [&] {
    if (!runner || nodes != fresh->layout->nodes()) {
      runner = std::make_unique<Runner>(*endpoint, options.place, sms_for(options, fresh->ranks_on_this_gpu),
                                        [this] { poll_in_call(); });
    }
    nodes = fresh->layout->nodes();
    runner->reset(*fresh->initial_state());
    return "";
  });
  membership = std::move(fresh);
  mailbox = &membership->own_mailbox();
  arena = static_cast<char*>(membership->arena->memory().data);
  proxy = std::make_unique<Proxy>(*endpoint, *membership);
  std::erase_if(retired, [](const RetiredMemory& memory) { return memory.free_if_fenced(); });
}

void ExpertGroup::Impl::leave() {
  if (!membership) return;
  slots = {};
  // An interruption ends the wait for the proxy, but the rest must still be done.
  std::exception_ptr interruption;
  try {
    if (!lock.was_interrupted()) proxy->finish([this] { lock.poll_signals(); });
  } catch (...) {
    interruption = std::current_exception();
  }
  proxy.reset();
  const Duration timeout = endpoint->timeout();
  retired.emplace_back(*membership, has_stuck_rank() ? std::min(kCloseWithStuckRank, timeout) : timeout);
  const std::unique_ptr<Membership> left = std::move(membership);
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
  return std::any_of(mailbox->masked, mailbox->masked + layout().shape().ranks,
                     [](u64& masked) { return std::atomic_ref(masked).load() != 0; });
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
    throw error_for(failure, shape, proxy->transfer_error(failure.rank));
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
  GroupInfo info{.nodes = impl_->nodes,
                 .sms = impl_->runner->sms(),
                 .buffer_bytes = impl_->membership->buffer_bytes(),
                 .proxy_commands = impl_->proxy->messages_sent(),
                 .pool_bytes = layout.pool_bytes(),
                 .segment_bytes = allows_in_place(layout.shape()) ? layout.segment_bytes() : 0,
                 .in_flight = !std::ranges::all_of(impl_->slots, &CallSlot::is_free)};
  for (int rank = 0; rank < layout.shape().ranks; ++rank) {
    if (std::atomic_ref(impl_->mailbox->masked[rank]).load() != 0) info.masked.push_back(rank);
  }
  return info;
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
  impl_->options.pool_bytes = options.pool_bytes;
  impl_->options.late_timeout = options.late_timeout;
  try {
    impl_->join(all_gather);
  } catch (...) {
    impl_->runner->stop();  // The state that graphs use may point at the memory of the failed membership.
    throw;
  }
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
  const Instant began = Clock::now();
  for (RetiredMemory& memory : impl_->retired) {
    memory.revoke(*impl_->endpoint);
    const Duration limit = is_first_close && !lock.was_interrupted() ? memory.close_timeout() : kCloseAfterInterrupt;
    if (!memory.wait_until(began + limit, [&] { lock.poll_signals(); })) return false;
  }
  impl_->endpoint->close_regardless(lock.was_interrupted() ? kCloseAfterInterrupt : timeout());
  impl_->retired.clear();
  return true;
}

}  // namespace crossdock::ep
