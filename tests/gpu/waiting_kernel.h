#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace crossdock::testing {

/// Queues a kernel of one thread block. It waits until the counter is at least `value`, and then copies the words. If
/// that takes more than ten seconds, it copies nothing.
void copy_once_counted(const std::uint64_t* counter, std::uint64_t value, const std::uint64_t* from, std::uint64_t* to,
                       std::size_t words, cudaStream_t stream);

}  // namespace crossdock::testing
