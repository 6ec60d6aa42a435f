// Computes a DispatchLayout on a GPU. The kernel has one block, so that it can clear its counters without another
// launch.

#include "engine/device/cuda/check.h"
#include "engine/ep/cuda/launch.h"

namespace crossdock::ep {
namespace {

constexpr unsigned kThreads = 1024;
constexpr unsigned kLoadsInFlight = 8;

__global__ void __launch_bounds__(kThreads) dispatch_layout_kernel(const DispatchLayout layout) {
  __shared__ int per_expert[kMaxExperts];
  __shared__ int per_rank[kMaxRanks];
  const unsigned experts = layout.num_experts, ranks = layout.ranks, top_k = static_cast<unsigned>(layout.top_k);
  const auto entries = static_cast<unsigned>(layout.tokens * top_k),
             cells = static_cast<unsigned>(layout.tokens * ranks);

  for (unsigned at = threadIdx.x; at < experts; at += kThreads) per_expert[at] = 0;
  for (unsigned at = threadIdx.x; at < ranks; at += kThreads) per_rank[at] = 0;
  for (unsigned at = threadIdx.x; at < cells; at += kThreads) layout.in_rank[at] = false;
  __syncthreads();

  for (unsigned first = threadIdx.x; first < entries; first += kLoadsInFlight * kThreads) {
    std::int64_t ids[kLoadsInFlight];
#pragma unroll
    for (unsigned turn = 0; turn < kLoadsInFlight; ++turn) {
      const unsigned at = first + turn * kThreads;
      ids[turn] = at < entries ? layout.experts[at] : -1;
    }
#pragma unroll
    for (unsigned turn = 0; turn < kLoadsInFlight; ++turn) {
      const unsigned at = first + turn * kThreads;
      const int expert = layout.add_entry(at / top_k, ids[turn]);
      if (at < entries) layout.valid_experts[at] = expert;
      if (expert >= 0) atomicAdd(per_expert + expert, 1);
    }
  }
  __syncthreads();

  // The stride is a multiple of the ranks, so each thread stays in one rank's column.
  const unsigned stride = kThreads / ranks * ranks;
  int tokens = 0;
  for (unsigned at = threadIdx.x; threadIdx.x < stride && at < cells; at += stride) tokens += layout.in_rank[at];
  atomicAdd(per_rank + threadIdx.x % ranks, tokens);
  __syncthreads();

  for (unsigned at = threadIdx.x; at < experts; at += kThreads) layout.per_expert[at] = per_expert[at];
  for (unsigned at = threadIdx.x; at < ranks; at += kThreads) layout.per_rank[at] = per_rank[at];
}

}  // namespace

void crossdock_launch_dispatch_layout(const DispatchLayout& layout, void* stream) {
  static_assert(kMaxRanks <= kThreads);
  dispatch_layout_kernel<<<1, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(layout);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace crossdock::ep
