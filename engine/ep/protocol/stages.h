#pragma once

// The protocol's entry points: one for each kind of call.

#include "engine/ep/protocol/combine.h"
#include "engine/ep/protocol/dispatch.h"

namespace crossdock::ep {

template <ThreadGroup Threads>
CROSSDOCK_DEVICE void run_stage(Threads& threads, const DispatchCall& call, DispatchStage stage) {
  Dispatch<Threads> dispatch(threads, call, stage);
  switch (stage) {
    case DispatchStage::count:
      return dispatch.count();
    case DispatchStage::send:
      return dispatch.send();
    case DispatchStage::await_tokens:
      return dispatch.await_tokens();
    case DispatchStage::gather:
      return dispatch.gather();
  }
}

template <ThreadGroup Threads>
CROSSDOCK_DEVICE void run_stage(Threads& threads, const CombineCall& call, CombineStage stage) {
  Combine<Threads> combine(threads, call, stage);
  switch (stage) {
    case CombineStage::rank_sum:
      return combine.rank_sum();
    case CombineStage::await_rank_sums:
      return combine.await_rank_sums();
    case CombineStage::node_sum:
      return combine.node_sum();
    case CombineStage::final_sum:
      return combine.final_sum();
  }
}

/// Runs in one block.
template <ThreadGroup Threads>
CROSSDOCK_DEVICE void run_control(Threads& threads, const ControlCall& call) {
  using Action = ControlCall::Action;
  if (call.action == Action::abandon) {
    const Failure failure{Failure::Cause::abandoned, call.shape.rank, call.shape.rank};
    return threads.for_each(1, [&](int) { fail_group<Threads>(call.shape, *call.state, failure.pack()); });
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
