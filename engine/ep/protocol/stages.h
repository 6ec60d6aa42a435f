#pragma once

// The protocol's entry points: one for each kind of call.

#include "engine/ep/protocol/combine.h"
#include "engine/ep/protocol/dispatch.h"

namespace crossdock::ep {

template <ThreadGroup Threads>
CROSSDOCK_DEVICE void run_iteration(Threads& threads, const DispatchCall& call, const Iteration& iteration) {
  Dispatch<Threads>(threads, call, iteration).run();
}

template <ThreadGroup Threads>
CROSSDOCK_DEVICE void run_iteration(Threads& threads, const CombineCall& call, const Iteration& iteration) {
  Combine<Threads>(threads, call, iteration).run();
}

/// Runs in one block.
template <ThreadGroup Threads>
CROSSDOCK_DEVICE void run_control(Threads& threads, const ControlCall& call) {
  using Action = ControlCall::Action;
  if (call.action == Action::abandon) {
    const Waiter<Threads> waiter(call.shape, *call.state);
    return threads.for_each(1, [&](int) { waiter.fail(Failure::Cause::abandoned, call.shape.rank); });
  }
  threads.for_each(call.shape.ranks, [&](int rank) {
    MaskState& mask = call.state->masks[rank];
    if (call.action == Action::read_masks) {
      call.masks[rank] = mask != MaskState::none ? 1 : 0;
    } else if (rank == call.rank && mask != MaskState::applied) {
      mask = call.action == Action::mask ? MaskState::requested : MaskState::none;
    }
  });
}

}  // namespace crossdock::ep
