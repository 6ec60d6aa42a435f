// The kernels that run before or after a call, and need no group. engine/ep/standalone.cc has their twins for the host.

#include <algorithm>

#include "engine/device/cuda/check.h"
#include "engine/ep/cuda/standalone_launch.h"

namespace crossdock::ep {
namespace {

constexpr unsigned kThreads = 256;
// Only the device knows how many rows are valid, so this many blocks share all the slabs' rows.
constexpr std::int64_t kUnpackingBlocks = 1024;

unsigned blocks_for(std::int64_t items) { return static_cast<unsigned>((items + kThreads - 1) / kThreads); }

__device__ std::int64_t thread_index() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__device__ u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ std::uint32_t load_acquire(const std::uint32_t* word) {
  std::uint32_t value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__global__ void slot_mapping_kernel(const SlotMapping mapping) {
  if (thread_index() < mapping.entries) mapping.map(thread_index());
}

__global__ void nvfp4_quantization_kernel(const Nvfp4Quantization quantization) {
  if (thread_index() < quantization.groups()) quantization.quantize(thread_index());
}

__global__ void nvfp4_unpacking_kernel(const Nvfp4Unpacking unpacking) {
  const std::int64_t rows = unpacking.rows_of(blockIdx.y);
  for (std::int64_t row = blockIdx.x; row < rows; row += gridDim.x)
    unpacking.unpack(blockIdx.y, row, static_cast<int>(threadIdx.x), kThreads);
}

__global__ void result_wait_kernel(const ResultWait wait) {
  const u64 began = now_ns();
  for (std::int64_t block = threadIdx.x; block < wait.blocks(); block += kThreads) {
    const std::int64_t end = wait.end_row(block);
    if (end <= wait.first_row(block)) continue;
    const auto is_complete = [&] { return load_acquire(wait.signals + block) >= wait.threshold; };
    while (!is_complete() && now_ns() - began < wait.timeout_ns) __nanosleep(100);
    if (is_complete()) continue;
    *wait.timed_out = 1;
    // Bytes of all ones are NaN in every format.
    char* slab = wait.results + block / wait.slab_blocks() * wait.slab_stride;
    for (std::int64_t row = wait.first_row(block); row < end; ++row)
      memset(slab + row * wait.row_stride, 0xff, static_cast<std::size_t>(wait.row_bytes));
  }
}

template <class Arguments>
void launch(void (*kernel)(Arguments), const Arguments& arguments, dim3 blocks, void* stream) {
  if (blocks.x == 0 || blocks.y == 0) return;
  kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace

void crossdock_launch_slot_mapping(const SlotMapping& mapping, void* stream) {
  launch(slot_mapping_kernel, mapping, blocks_for(mapping.entries), stream);
}

void crossdock_launch_nvfp4_quantization(const Nvfp4Quantization& quantization, void* stream) {
  launch(nvfp4_quantization_kernel, quantization, blocks_for(quantization.groups()), stream);
}

void crossdock_launch_nvfp4_unpacking(const Nvfp4Unpacking& unpacking, void* stream) {
  // Routing is uneven, so even one of many experts gets several blocks.
  const std::int64_t share =
      std::max<std::int64_t>(kUnpackingBlocks / std::max<std::int64_t>(unpacking.experts, 1), 16);
  const dim3 blocks(static_cast<unsigned>(std::min(share, unpacking.slab_rows)),
                    static_cast<unsigned>(unpacking.experts));
  launch(nvfp4_unpacking_kernel, unpacking, blocks, stream);
}

void crossdock_launch_result_wait(const ResultWait& wait, void* stream) { launch(result_wait_kernel, wait, 1, stream); }

}  // namespace crossdock::ep
