// The calls of an ExpertGroup: which iterations each half of a dispatch or a combine runs.

#include <atomic>
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "engine/ep/checks.h"
#include "engine/ep/group_impl.h"
#include "engine/ep/prepare.h"

namespace crossdock::ep {
namespace {

using Until = Schedule::Until;

Until end_of_first_half(const Call& call) { return call.single_phase ? Until::arrived : Until::sent; }

/// The view of one field of a handle's entries, whose type is `Field` and which lies `field_offset` bytes into an
/// Entry.
template <class Field>
HandleLayout::View entry_view(const Shape& shape, std::size_t field_offset) {
  constexpr std::int64_t kSize = sizeof(Field);
  constexpr std::int64_t kStride = sizeof(Entry) / sizeof(Field);
  const std::int64_t first = DispatchHandle::entries_at(shape) * std::int64_t{sizeof(int)};
  return {.shape = {shape.ranks, shape.max_tokens, shape.top_k},
          .strides = {kStride * shape.top_k * shape.max_tokens, kStride * shape.top_k, kStride},
          .offset = (first + static_cast<std::int64_t>(field_offset)) / kSize};
}

}  // namespace

template <class CallType>
CallType& ExpertGroup::Impl::start(const CallType& call) {
  lock.require_outside_handler();
  CallSlot& slot = slot_at(next_slot);
  if (!slot.is_free()) {
    throw std::invalid_argument(
        "a call can't start until the last but one has been waited for: at most two are in flight");
  }
  auto& started = slot.call.emplace<CallType>(call);
  slot.schedule.emplace(started);
  started.state = runner->state();
  started.slot = std::exchange(next_slot, (next_slot + 1) % kCallSlots);
  return started;
}

template <class CallType>
CallType& ExpertGroup::Impl::in_flight(int slot) {
  require_membership();
  lock.require_outside_handler();
  auto* call = std::get_if<CallType>(&slot_at(slot).call);
  if (!call) throw std::invalid_argument("that call is not in flight");
  return *call;
}

template <class CallType>
void ExpertGroup::Impl::run(const CallType& call, Schedule& schedule, Until until, void* stream) const {
  while (const std::optional<Iteration> iteration = schedule.next(until)) runner->run(call, *iteration, stream);
}

void ExpertGroup::Impl::control(ControlCall call, void* stream) const {
  call.shape = layout().shape();
  call.state = runner->state();
  runner->run(call, stream);
}

int ExpertGroup::send_tokens(const Routing& routing, DispatchCall call, void* stream) {
  const auto guard = impl_->lock.acquire();
  impl_->check();
  prepare(call, impl_->layout(), routing, !impl_->on_gpu());
  DispatchCall& started = impl_->start(call);
  Schedule& schedule = *impl_->slot_at(started.slot).schedule;
  if (!started.in_place) {
    impl_->run(started, schedule, end_of_first_half(started), stream);
    return started.slot;
  }

  Memory& offered = impl_->slot_at(started.slot).offered;
  if (!impl_->on_gpu()) {
    offered = impl_->membership->pool->take_largest();
  } else if (call.segment) {
    // The caller chooses the segment, since only it knows when its streams are done with one.
    offered = {call.segment, static_cast<std::uint64_t>(call.segment_bytes), impl_->options.place};
  } else {
    offered = {.data = impl_->arena};
  }
  started.offset = static_cast<char*>(offered.data) - impl_->arena;
  started.segment_bytes = static_cast<std::int64_t>(offered.nbytes);
  impl_->runner->run(started, *schedule.next(Until::arrived), stream);
  // The host needs only the counts, so the rows move while the caller allocates the outputs.
  impl_->runner->await(stream, [&] { impl_->run(started, schedule, Until::arrived, stream); });
  return started.slot;
}

ReceivedRows ExpertGroup::await_tokens(int slot, void* stream) {
  const auto guard = impl_->lock.acquire();
  auto& call = impl_->in_flight<DispatchCall>(slot);
  Schedule& schedule = *impl_->slot_at(slot).schedule;
  impl_->run(call, schedule, Until::arrived, stream);
  if (!call.exact) return {call.rows};
  if (!call.in_place) impl_->runner->await(stream);
  impl_->check();

  ProxyMailbox& mailbox = *impl_->mailbox;
  call.rows = static_cast<int>(std::atomic_ref(mailbox.rows[slot]).load());
  ReceivedRows rows{call.rows, {}, scales_offset(call.rows, call.row_bytes)};
  rows.counts.assign(mailbox.counts[slot], mailbox.counts[slot] + call.shape.local_experts);
  rows.most_tokens = static_cast<int>(std::atomic_ref(mailbox.most_tokens[slot]).load());
  schedule.limit_to(rows.most_tokens);
  rows.overflowed = std::atomic_ref(mailbox.overflows[slot]).exchange(0) != 0;
  const auto nbytes = static_cast<std::uint64_t>(rows.scales_offset + rows.count * call.scale_bytes);
  Pool& pool = *impl_->membership->pool;
  // On the host, even staged rows go to the pool, since faulting in fresh pages would cost more than the copy.
  if (!call.in_place && !impl_->on_gpu()) rows.pooled = pool.take(nbytes);
  if (Memory offered = std::exchange(impl_->slot_at(slot).offered, {}); nbytes > 0 && nbytes <= offered.nbytes) {
    if (!impl_->on_gpu()) pool.shrink(offered, nbytes);
    rows.pooled = std::move(offered);
  }
  return rows;
}

void ExpertGroup::place_tokens(int slot, const DispatchOutputs& outputs, void* stream) {
  const auto guard = impl_->lock.acquire();
  DispatchCall call = impl_->in_flight<DispatchCall>(slot);
  Schedule schedule = *std::exchange(impl_->slot_at(slot), {}).schedule;
  call.outputs = outputs;
  impl_->run(call, schedule, Until::done, stream);
  if (!impl_->on_gpu()) impl_->check();
}

void ExpertGroup::Impl::offer_in_place(CombineCall& call) {
  // With `expand`, a token may have several rows here. Summing them first sends fewer bytes than reading them in place.
  if (call.shape.expand || !call.shape.allows_in_place() || call.captured) return;
  // Every rank gets here in the same call, so each then has a lender to map what the others lend.
  if (!lender && on_gpu() && call.shape.ranks > 1) lender = std::make_unique<Lender>(*endpoint, *membership);
  if (!call.single_phase || call.input_stride != call.row_bytes) return;
  if (membership->pool->contains(call.input)) {
    call.offset = call.input - arena;
  } else if (const auto lent = lender ? lender->find(call.input, call.input_rows * call.row_bytes) : std::nullopt) {
    call.loan = lent->loan;
    call.offset = lent->offset;
    call.loan_use = lent->use;
  } else {
    return;
  }
  call.in_place = true;
  ++in_place_combines;
}

int ExpertGroup::send_results(const Routing& routing, CombineCall call, void* stream) {
  const auto guard = impl_->lock.acquire();
  impl_->check();
  prepare(call, impl_->layout(), routing);
  impl_->offer_in_place(call);
  const CombineCall& started = impl_->start(call);
  impl_->run(started, *impl_->slot_at(started.slot).schedule, end_of_first_half(started), stream);
  return started.slot;
}

void ExpertGroup::sum_results(int slot, void* output, void* stream) {
  const auto guard = impl_->lock.acquire();
  CombineCall call = impl_->in_flight<CombineCall>(slot);
  Schedule schedule = *std::exchange(impl_->slot_at(slot), {}).schedule;
  call.output = static_cast<char*>(output);
  impl_->run(call, schedule, Until::done, stream);
  if (!impl_->on_gpu()) impl_->check();
}

Unsent ExpertGroup::unsent(int slot) const {
  const auto guard = impl_->lock.acquire();
  const std::optional<Schedule>& schedule = impl_->slot_at(slot).schedule;
  return schedule ? Unsent{schedule->holds_input(), schedule->holds_up_peers()} : Unsent{};
}

void ExpertGroup::abandon(void* stream) {
  const auto guard = impl_->lock.acquire();
  if (impl_->membership) impl_->control({ControlCall::Action::abandon}, stream);
}

void ExpertGroup::set_mask(int rank, bool masked, void* stream) {
  const auto guard = impl_->lock.acquire();
  const Shape& shape = impl_->layout().shape();
  if (!shape.mask_failures) throw std::invalid_argument("the group was made without mask_failures");
  require_within("rank", rank, 0, shape.ranks - 1);
  impl_->control({masked ? ControlCall::Action::mask : ControlCall::Action::unmask, rank}, stream);
}

void ExpertGroup::read_masks(int* masks, void* stream) {
  const auto guard = impl_->lock.acquire();
  impl_->control({.action = ControlCall::Action::read_masks, .masks = masks}, stream);
}

HandleLayout ExpertGroup::handle_layout(const Routing& routing) const {
  const auto guard = impl_->lock.acquire();
  const Shape shape = shape_for(impl_->layout(), routing);
  return {.words = DispatchHandle::words_for(shape),
          .tokens = {.shape = {shape.ranks}, .strides = {1}, .offset = DispatchHandle::kTokensAt},
          .experts = entry_view<std::int16_t>(shape, offsetof(Entry, expert)),
          .rows = entry_view<int>(shape, offsetof(Entry, position)),
          .weights = entry_view<float>(shape, offsetof(Entry, weight))};
}

std::optional<Memory> ExpertGroup::take_from_pool(std::uint64_t nbytes) {
  const auto guard = impl_->lock.acquire();
  impl_->check();
  return impl_->membership->pool->take(nbytes);
}

void ExpertGroup::mark_captured() {
  const auto guard = impl_->lock.acquire();
  impl_->runner->keep_state_for_graphs();
}

}  // namespace crossdock::ep
