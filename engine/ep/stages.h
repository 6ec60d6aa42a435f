#pragma once

#include "engine/ep/combine.h"
#include "engine/ep/dispatch.h"

namespace crossdock::ep {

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
    case Stage::finish:
      return Combine<Crew>(crew, call, stage).finish();
  }
}

}  // namespace crossdock::ep
