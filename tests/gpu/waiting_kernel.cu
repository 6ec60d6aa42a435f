#include "tests/gpu/waiting_kernel.h"

namespace crossdock::testing {
namespace {

__device__ std::uint64_t nanoseconds() {
  std::uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ std::uint64_t acquire(const std::uint64_t* word) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__global__ void wait_and_copy(const std::uint64_t* counter, std::uint64_t value, const std::uint64_t* from,
                              std::uint64_t* to, std::size_t words) {
  bool late = false;
  if (threadIdx.x == 0) {
    for (const std::uint64_t began = nanoseconds(); !late && acquire(counter) < value;) {
      late = nanoseconds() - began > 10'000'000'000;
    }
  }
  if (__syncthreads_or(late)) return;
  // The last bytes to arrive are read first.
  for (std::size_t index = threadIdx.x; index < words; index += blockDim.x) {
    to[words - 1 - index] = from[words - 1 - index];
  }
}

}  // namespace

void copy_once_counted(const std::uint64_t* counter, std::uint64_t value, const std::uint64_t* from, std::uint64_t* to,
                       std::size_t words, cudaStream_t stream) {
  wait_and_copy<<<1, 256, 0, stream>>>(counter, value, from, to, words);
}

}  // namespace crossdock::testing
