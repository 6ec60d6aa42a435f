#include "engine/memory/gpu_ordering.h"

#include <set>

#include "engine/memory/region.h"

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

}  // namespace crossdock
