// Bare loops on the GPU: one simple kernel with its ids uploaded, and contiguous copies of as many bytes.

#include <cuda_runtime.h>

#include <cstring>

#include "benchmarks/plain.h"

namespace {

using plain::Ids;

constexpr unsigned kRounds = 41;

void check(cudaError_t result) { plain::require(result == cudaSuccess, cudaGetErrorString(result)); }

__global__ void copy_blocks(const uint4* from, const std::uint64_t* from_ids, uint4* to, const std::uint64_t* to_ids,
                            unsigned words) {
  from += from_ids[blockIdx.x] * words;
  to += to_ids[blockIdx.x] * words;
  for (unsigned word = threadIdx.x; word < words; word += blockDim.x) to[word] = from[word];
}

}  // namespace

int main(int count, char** arguments) {
  const plain::Workload workload(count, arguments);
  const std::size_t id_bytes = workload.blocks * sizeof(std::uint64_t);
  const std::size_t nbytes = workload.blocks * workload.size;
  uint4 *ours, *theirs, *pinned;
  std::uint64_t *host_ids, *ids;
  cudaStream_t stream;
  check(cudaMalloc(&ours, workload.pool));
  check(cudaMalloc(&theirs, workload.pool));
  check(cudaMalloc(&ids, 2 * id_bytes));
  check(cudaMallocHost(&pinned, nbytes));
  check(cudaMallocHost(&host_ids, 2 * id_bytes));
  check(cudaStreamCreate(&stream));

  for (const bool writes : {true, false}) {
    workload.report("kernel", writes, kRounds, [&](const Ids& here, const Ids& there) {
      std::memcpy(host_ids, (writes ? here : there).data(), id_bytes);
      std::memcpy(host_ids + workload.blocks, (writes ? there : here).data(), id_bytes);
      check(cudaMemcpyAsync(ids, host_ids, 2 * id_bytes, cudaMemcpyDefault, stream));
      copy_blocks<<<workload.blocks, 256, 0, stream>>>(writes ? ours : theirs, ids, writes ? theirs : ours,
                                                       ids + workload.blocks, workload.size / sizeof(uint4));
      check(cudaStreamSynchronize(stream));
    });
    for (uint4* other : {theirs, pinned}) {
      workload.report(
          other == pinned ? "contiguous, pinned" : "contiguous", writes, kRounds, [&](const Ids&, const Ids&) {
            check(cudaMemcpyAsync(writes ? other : ours, writes ? ours : other, nbytes, cudaMemcpyDefault, stream));
            check(cudaStreamSynchronize(stream));
          });
    }
  }
}
