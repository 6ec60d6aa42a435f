#include "engine/ep/runner.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/ep/gpu_entry.h"
#include "engine/os/system.h"

namespace crossdock::ep {
namespace {

Memory allocate(Endpoint& endpoint, Place place) {
  // On a GPU the state may be kept for ever, for graphs. It can't come from a region, which would keep the endpoint
  // too.
  if (place.on_gpu()) {
    std::shared_ptr<void> bytes = gpu().allocate(place.device, sizeof(RankState));
    return {bytes.get(), sizeof(RankState), place, false, bytes};
  }
  const Region region = endpoint.allocate(sizeof(RankState), place);
  Memory memory = region.memory();
  region.close();
  return memory;
}

void await_gpu_work(const std::unique_ptr<GpuWork>& work, const Poll& poll) {
  for (Poller poller(poll); work && !work->done();) {
    const Duration waited = poller.tick();
    waited < kPollInterval ? static_cast<void>(sched_yield()) : std::this_thread::sleep_for(poll_interval(waited));
  }
}

}  // namespace

Runner::Runner(Endpoint& endpoint, Place place, unsigned sms, Poll poll, WakeProxy wake_proxy)
    : state_(allocate(endpoint, place)), sms_(sms), poll_(std::move(poll)), wake_proxy_(std::move(wake_proxy)) {
  if (!place.on_gpu()) return;
  upload_ = allocate(endpoint, {MemoryKind::pinned});
  const auto bound = gpu().bind_thread(place.device);
  may_start_early_ = CROSSDOCK_GPU_ENTRY(crossdock_load_ep)();
}

void Runner::keep_state_for_graphs() {
  static auto* const kept_states = new std::vector<std::shared_ptr<void>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!std::exchange(state_is_kept_, true)) kept_states->push_back(state_.keeper);
}

void Runner::reset(RankState& fresh) const {
  fresh.channel.queue.producers = &state()->channel.producers;
  std::memcpy(state_.place.on_gpu() ? upload_.data : state_.data, &fresh, sizeof fresh);
  if (!state_.place.on_gpu()) return;
  const auto whole = [](const Memory& memory) {
    return Layout(Pattern::run(os::address_of(memory.data), memory.nbytes));
  };
  std::unique_ptr<GpuWork> copy;
  while (!(copy = gpu().copy(state_.place.device, whole(upload_), whole(state_), 1))) sched_yield();
  await_gpu_work(copy, [] {});
}

void Runner::stop() const {
  if (!state_is_kept_) return;
  const auto closed = std::make_unique<RankState>();
  closed->failure = Failure{Failure::Cause::closed, 0, 0}.pack();
  reset(*closed);
}

unsigned Runner::blocks_for(const Call& call) const {
  // A few tokens are done sooner by few blocks, since the last must hear from all the others.
  constexpr std::int64_t kFewBlocks = 8;
  constexpr std::int64_t kBytesForBlock = 8192;
  const std::int64_t nbytes = std::int64_t{call.shape.ranks} * call.shape.max_tokens * call.row_bytes;
  const unsigned most = call.sms != 0 ? std::min(call.sms, sms_) : sms_;
  return static_cast<unsigned>(std::min<std::int64_t>(most, std::max(kFewBlocks, nbytes / kBytesForBlock + 1)));
}

void Runner::run(const DispatchCall& call, const Iteration& iteration, void* stream) const {
  if (!state_.place.on_gpu()) return run_on_host(call, iteration, poll_, wake_proxy_);
  static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_dispatch);
  const bool moves_rows = iteration.first || iteration.middle || iteration.last;
  const auto bound = gpu().bind_thread(state_.place.device);
  launch(call, iteration, {moves_rows ? blocks_for(call) : 1, stream, may_start_early_});
}

void Runner::run(const CombineCall& call, const Iteration& iteration, void* stream) const {
  if (!state_.place.on_gpu()) return run_on_host(call, iteration, poll_, wake_proxy_);
  static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_combine);
  const bool moves_rows = (iteration.first && !call.in_place) || iteration.middle || iteration.last;
  const auto bound = gpu().bind_thread(state_.place.device);
  launch(call, iteration, {moves_rows ? blocks_for(call) : 1, stream, may_start_early_});
}

void Runner::run(const ControlCall& call, void* stream) const {
  if (!state_.place.on_gpu()) return run_on_host(call, poll_, wake_proxy_);
  static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_control);
  const auto bound = gpu().bind_thread(state_.place.device);
  launch(call, stream);
}

void Runner::await(void* stream, const std::function<void()>& meanwhile) const {
  const std::unique_ptr<GpuWork> earlier = state_.place.on_gpu() ? gpu().mark(state_.place.device, stream) : nullptr;
  if (meanwhile) meanwhile();
  await_gpu_work(earlier, poll_);
}

}  // namespace crossdock::ep
