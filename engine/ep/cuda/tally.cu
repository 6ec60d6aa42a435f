// A tally in one block, so that no counter has to be cleared by a launch of its own.

#include "engine/device/cuda/check.h"
#include "engine/ep/tally.h"

namespace crossdock::ep {
namespace {

constexpr unsigned kThreads = 1024;
constexpr unsigned kLoadsInFlight = 8;

__global__ void __launch_bounds__(kThreads) count(const Tally tally) {
  __shared__ int per_expert[kMaxExperts];
  __shared__ int per_rank[kMaxRanks];
  const unsigned experts = tally.num_experts, ranks = tally.ranks, top_k = static_cast<unsigned>(tally.top_k);
  const auto entries = static_cast<unsigned>(tally.tokens * top_k), cells = static_cast<unsigned>(tally.tokens * ranks);

  for (unsigned at = threadIdx.x; at < experts; at += kThreads) per_expert[at] = 0;
  for (unsigned at = threadIdx.x; at < ranks; at += kThreads) per_rank[at] = 0;
  for (unsigned at = threadIdx.x; at < cells; at += kThreads) tally.in_rank[at] = false;
  __syncthreads();

  for (unsigned first = threadIdx.x; first < entries; first += kLoadsInFlight * kThreads) {
    std::int64_t ids[kLoadsInFlight];
#pragma unroll
    for (unsigned turn = 0; turn < kLoadsInFlight; ++turn) {
      const unsigned at = first + turn * kThreads;
      ids[turn] = at < entries ? tally.experts[at] : -1;
    }
#pragma unroll
    for (unsigned turn = 0; turn < kLoadsInFlight; ++turn) {
      const unsigned at = first + turn * kThreads;
      const int expert = tally.enter(at / top_k, ids[turn]);
      if (at < entries) tally.counted[at] = expert;
      if (expert >= 0) atomicAdd(per_expert + expert, 1);
    }
  }
  __syncthreads();

  // With this stride, a thread stays in one rank's column.
  const unsigned stride = kThreads / ranks * ranks;
  int tokens = 0;
  for (unsigned at = threadIdx.x; threadIdx.x < stride && at < cells; at += stride) tokens += tally.in_rank[at];
  atomicAdd(per_rank + threadIdx.x % ranks, tokens);
  __syncthreads();

  for (unsigned at = threadIdx.x; at < experts; at += kThreads) tally.per_expert[at] = per_expert[at];
  for (unsigned at = threadIdx.x; at < ranks; at += kThreads) tally.per_rank[at] = per_rank[at];
}

}  // namespace

void crossdock_launch_tally(const Tally& tally, void* stream) {
  static_assert(kMaxRanks <= kThreads);
  count<<<1, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(tally);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace crossdock::ep
