#pragma once

// Queue pairs on a provider that makes progress only while it is called.

#include "backends/libfabric/regions.h"
#include "engine/os/executor.h"

namespace crossdock::libfabric {

/// All the queue pairs of the result share one new endpoint, and destroying the result closes that endpoint. A task on
/// `threads` makes progress whenever the user doesn't, so the peer is served with no call from this side.
std::unique_ptr<QueuePairs> make_queue_pairs(Device& device, std::shared_ptr<RegionTable> regions,
                                             std::shared_ptr<os::Executor> threads, const QueueOptions& options);

}  // namespace crossdock::libfabric
