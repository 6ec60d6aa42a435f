#pragma once

#include "engine/ep/combine.h"
#include "engine/ep/dispatch.h"

namespace crossdock::ep {

/// One block. It asks for, or lifts, the mask of the rank `tokens`, as `rows` says; or it puts all masks in `counts`.
template <class Crew>
CROSSDOCK_STEP void change_masks(Crew& crew, const Call& call) {
  crew.each(call.shape.ranks, [&](int rank) {
    Mask& mask = call.state->masked[rank];
    if (call.counts) {
      call.counts[rank] = mask != Mask::none ? 1 : 0;
    } else if (rank == call.tokens && mask != Mask::applied) {
      mask = call.rows != 0 ? Mask::asked : Mask::none;
    }
  });
}

template <class Crew>
CROSSDOCK_STEP void run_stage(Crew& crew, const Call& call, Stage stage) {
  switch (stage) {
    case Stage::count:
      return Dispatch<Crew>(crew, call, stage).count();
    case Stage::send:
      return Dispatch<Crew>(crew, call, stage).send();
    case Stage::meet:
      return Dispatch<Crew>(crew, call, stage).meet();
    case Stage::gather:
      return Dispatch<Crew>(crew, call, stage).gather();
    case Stage::share:
      return Combine<Crew>(crew, call, stage).share();
    case Stage::await_shares:
      return Combine<Crew>(crew, call, stage).await_shares();
    case Stage::forward:
      return Combine<Crew>(crew, call, stage).forward();
    case Stage::abandon:
      return crew.each(1, [&](int) { Step<Crew>(call, true).fail(Failure::Cause::abandoned, call.shape.rank); });
    case Stage::mask:
      return change_masks(crew, call);
    case Stage::finish:
      return Combine<Crew>(crew, call, stage).finish();
  }
}

}  // namespace crossdock::ep
