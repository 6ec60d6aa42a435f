#include "engine/initiator/gpu_event_poller.h"

#include <set>

#include "engine/endpoint/engine.h"

namespace crossdock {

After mark_now(const After& after, int device) {
  if (after.event) return {.marked = gpu().snapshot(after.event.get())};
  if (after.stream) return {.marked = gpu().mark(after.stream->second, after.stream->first)};
  return {.marked = after.current_stream ? gpu().mark(device, after.current_stream(device)) : after.marked};
}

bool is_done(const After& marked) { return !marked.marked || marked.marked->done(); }

GpuWorks work_before(const After& after, const Span& span) {
  GpuWorks works;
  if (after.event || after.stream) {
    works.push_back(mark_now(after, 0).marked);
  } else if (after.marked) {
    if (!is_done(after)) works.push_back(after.marked);
  } else if (after.current_stream) {
    std::set<int> devices;
    for (const auto& region : span.sources()) {
      if (region->place.on_gpu()) devices.insert(region->place.device);
    }
    for (const int device : devices) works.push_back(mark_now(after, device).marked);
  }
  std::erase(works, nullptr);
  return works;
}

bool all_done(GpuWorks& works) {
  while (!works.empty() && works.back()->done()) works.pop_back();
  return works.empty();
}

void GpuEventPoller::hold(std::shared_ptr<TransferState> operation, GpuWorks works) {
  {
    const std::scoped_lock lock(mutex_);
    arrived_.push_back({std::move(operation), std::move(works)});
  }
  wake();
}

void GpuEventPoller::clear() {
  const std::scoped_lock lock(mutex_);
  arrived_.clear();
  held_.clear();
}

bool GpuEventPoller::release(Held& held) {
  Core& core = *held.operation->core;
  if (held.operation->ended()) return true;
  std::optional<Error> failure;
  try {
    if (!all_done(held.works)) return false;
  } catch (const std::exception& error) {
    failure.emplace(Fault::failed, fmt::format("the GPU work before it failed: {}", error.what()));
  }
  const std::scoped_lock lock(core.mutex);
  failure ? core.transfers.fail(*held.operation, *failure) : core.transfers.satisfy(*held.operation);
  return true;
}

os::Next GpuEventPoller::step() {
  bool changed = false;
  {
    const std::scoped_lock lock(mutex_);
    changed = !arrived_.empty();
    std::ranges::move(arrived_, std::back_inserter(held_));
    arrived_.clear();
  }
  if (std::erase_if(held_, release) > 0 || changed) last_change_ = Clock::now();
  if (held_.empty()) return {};
  // While many wait, a late start hides behind the rest, and each step costs a query for every one.
  constexpr std::size_t kFew = 8;
  return os::Next::poll(last_change_, held_.size() <= kFew ? 2000us : 200us);
}

}  // namespace crossdock
