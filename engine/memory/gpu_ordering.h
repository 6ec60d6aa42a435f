#pragma once

// The GPU work that must finish before a transfer or a ticket may touch its memory.

#include <memory>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/device/gpu.h"

namespace crossdock {

using GpuWorks = std::vector<std::shared_ptr<GpuWork>>;

/// Returns the unfinished work that `after` names for the span's memory. The caller holds no lock.
GpuWorks work_before(const After& after, const Span& span);

/// Drops the work that is done, and returns whether all of it is. The caller holds no lock.
bool all_done(GpuWorks& works);

}  // namespace crossdock
