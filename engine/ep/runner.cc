#include "engine/ep/runner.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/device/gpu.h"
#include "engine/ep/launch.h"
#include "engine/os/module.h"
#include "engine/os/system.h"

namespace crossdock::ep {
namespace {

Memory allocate(Endpoint& endpoint, Place place) {
  // A region's memory would hold its endpoint, and a graph's State is kept for ever.
  if (place.on_gpu()) {
    std::shared_ptr<void> bytes = gpu().allocate(place.device, sizeof(State));
    return {bytes.get(), sizeof(State), place, false, bytes};
  }
  const Region region = endpoint.allocate(sizeof(State), place);
  Memory memory = region.memory();
  region.close();
  return memory;
}

template <class Function>
Function* entry(const char* name) {
  return reinterpret_cast<Function*>(os::module_entry(kGpuModule, name));
}

void finish(const std::unique_ptr<GpuWork>& work, const Poll& poll) {
  for (Poller poller(poll); work && !work->done();) {
    const Duration waited = poller.tick();
    waited < kPollInterval ? static_cast<void>(sched_yield()) : std::this_thread::sleep_for(poll_interval(waited));
  }
}

}  // namespace

Runner::Runner(Endpoint& endpoint, Place place, unsigned sms, Poll poll)
    : state_(allocate(endpoint, place)), sms_(sms), poll_(std::move(poll)) {
  if (!place.on_gpu()) return;
  upload_ = allocate(endpoint, {MemoryKind::pinned});
  const auto bound = gpu().bind_thread(place.device);
  entry<decltype(crossdock_load_ep)>("crossdock_load_ep")();
}

void Runner::keep_for_graphs() {
  static auto* const for_ever = new std::vector<std::shared_ptr<void>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!std::exchange(kept_, true)) for_ever->push_back(state_.keeper);
}

void Runner::reset(const State& fresh) const {
  std::memcpy(state_.place.on_gpu() ? upload_.data : state_.data, &fresh, sizeof fresh);
  if (!state_.place.on_gpu()) return;
  const auto whole = [](const Memory& memory) {
    return Layout(Pattern::run(os::address_of(memory.data), memory.nbytes));
  };
  std::unique_ptr<GpuWork> copy;
  while (!(copy = gpu().copy(state_.place.device, whole(upload_), whole(state_), 1))) sched_yield();
  finish(copy, [] {});
}

void Runner::stop() const {
  if (!kept_) return;
  const auto closed = std::make_unique<State>();
  closed->failure = Failure{Failure::Cause::closed, 0, 0}.word();
  reset(*closed);
}

void Runner::run(const Call& call, Stage stage, void* stream) const {
  if (!state_.place.on_gpu()) return run_on_host(call, stage, poll_);
  static auto* const launch = entry<decltype(crossdock_launch_ep)>("crossdock_launch_ep");
  const bool one_block = stage == Stage::count || stage == Stage::meet || stage == Stage::await_shares ||
                         stage >= Stage::abandon || (stage == Stage::share && call.direct);
  const auto bound = gpu().bind_thread(state_.place.device);
  launch(call, stage, one_block ? 1 : std::min(call.sms != 0 ? call.sms : sms_, sms_), stream);
}

void Runner::await(void* stream, const std::function<void()>& meanwhile) const {
  const std::unique_ptr<GpuWork> earlier = state_.place.on_gpu() ? gpu().mark(state_.place.device, stream) : nullptr;
  if (meanwhile) meanwhile();
  finish(earlier, poll_);
}

}  // namespace crossdock::ep
