// The kernels that make a collective's output. None of them waits for anything.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

#include "engine/collectives/cuda/launch.h"
#include "engine/device/cuda/check.h"
#include "engine/device/cuda/preload.h"

namespace crossdock::collectives {
namespace {

constexpr unsigned kThreads = 256;
constexpr std::uint64_t kMaxGrid = 1 << 16;
constexpr unsigned kVectorBytes = 16;

template <class Item>
struct alignas(kVectorBytes) Vector {
  static constexpr unsigned kLanes = kVectorBytes / sizeof(Item);
  Item lanes[kLanes];
};

/// The type in which torch computes one step on items of this type.
template <class Item>
using Arithmetic = std::conditional_t<std::is_same_v<Item, double>, double, float>;

__device__ std::uint64_t first_index() { return std::uint64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ std::uint64_t grid_threads() { return std::uint64_t{gridDim.x} * kThreads; }

/// Returns how many vectors a block has, or 0 if any of the addresses, which come ORed together, is unaligned.
__host__ __device__ std::uint64_t vectors_in(const Blocks& blocks, std::uintptr_t addresses) {
  return addresses % kVectorBytes == 0 ? blocks.nbytes / kVectorBytes : 0;
}

template <class Item>
__device__ Item item_of(const Blocks& blocks, unsigned block, std::uint64_t index) {
  return reinterpret_cast<const Item*>(blocks.data[block])[index];
}

template <class Item>
__device__ Item combine(Op op, Item left, Item right) {
  if constexpr (std::is_integral_v<Item>) {
    // Unsigned arithmetic wraps around.
    const auto a = static_cast<std::uint64_t>(left), b = static_cast<std::uint64_t>(right);
    if (op == Op::min) return left < right ? left : right;
    if (op == Op::max) return left > right ? left : right;
    if (op == Op::sum) return static_cast<Item>(a + b);
    if (op == Op::product) return static_cast<Item>(a * b);
    return static_cast<Item>(op == Op::band ? a & b : op == Op::bor ? a | b : a ^ b);
  } else {
    const Arithmetic<Item> a = left, b = right;
    if (op == Op::sum || op == Op::avg) return Item(a + b);
    if (op == Op::product) return Item(a * b);
    if (isnan(a)) return left;
    if (isnan(b)) return right;
    return Item(op == Op::min ? fmin(a, b) : fmax(a, b));
  }
}

/// Sums or averages in float64, as `_wide_sum` does in Python. The scale keeps even float64 terms from overflowing.
template <class Item>
__device__ __noinline__ Item wide_sum(const Blocks& blocks, Op op, std::uint64_t index) {
  const double scale = 1U << (32 - __clz(static_cast<int>(blocks.count)));
  double total = Arithmetic<Item>(item_of<Item>(blocks, 0, index)) / scale;
  for (unsigned block = 1; block < blocks.count; ++block) {
    total += Arithmetic<Item>(item_of<Item>(blocks, block, index)) / scale;
  }
  if (op == Op::avg) total /= blocks.count;
  return Item(static_cast<Arithmetic<Item>>(total * scale));
}

/// Makes one result from its last term, and from what the other terms have been combined to.
template <class Item>
__device__ Item finish(const Blocks& blocks, Op op, std::uint64_t index, Item partial, Item last) {
  const Item total = combine(op, partial, last);
  if constexpr (!std::is_integral_v<Item>) {
    using Number = Arithmetic<Item>;
    if (op == Op::avg) {
      return isfinite(Number(total)) ? Item(Number(total) / Number(blocks.count)) : wide_sum<Item>(blocks, op, index);
    }
    if (op == Op::sum && blocks.count > 2 && !isfinite(Number(partial))) return wide_sum<Item>(blocks, op, index);
  }
  return total;
}

// A thread reads all terms of its items before it writes them, so the result may be one of the blocks.
template <class Item>
__global__ void reduce_kernel(const __grid_constant__ Blocks blocks, Op op, void* result, std::uint64_t vectors) {
  using Items = Vector<Item>;
  const unsigned last = blocks.count - 1;
  for (std::uint64_t index = first_index(); index < vectors; index += grid_threads()) {
    Items total = item_of<Items>(blocks, 0, index);
    const Items last_terms = item_of<Items>(blocks, last, index);
    for (unsigned block = 1; block < last; ++block) {
      const Items terms = item_of<Items>(blocks, block, index);
#pragma unroll
      for (unsigned lane = 0; lane < Items::kLanes; ++lane) {
        total.lanes[lane] = combine(op, total.lanes[lane], terms.lanes[lane]);
      }
    }
#pragma unroll
    for (unsigned lane = 0; lane < Items::kLanes; ++lane) {
      total.lanes[lane] = finish(blocks, op, index * Items::kLanes + lane, total.lanes[lane], last_terms.lanes[lane]);
    }
    static_cast<Items*>(result)[index] = total;
  }
  const std::uint64_t items = blocks.nbytes / sizeof(Item);
  for (std::uint64_t index = vectors * Items::kLanes + first_index(); index < items; index += grid_threads()) {
    Item total = item_of<Item>(blocks, 0, index);
    for (unsigned block = 1; block < last; ++block) total = combine(op, total, item_of<Item>(blocks, block, index));
    static_cast<Item*>(result)[index] = finish(blocks, op, index, total, item_of<Item>(blocks, last, index));
  }
}

__global__ void copy_kernel(const __grid_constant__ Blocks blocks, const __grid_constant__ Targets targets) {
  const char* from = blocks.data[blockIdx.y];
  char* to = targets.data[blockIdx.y];
  const std::uint64_t vectors =
      vectors_in(blocks, reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to));
  for (std::uint64_t index = first_index(); index < vectors; index += grid_threads()) {
    reinterpret_cast<uint4*>(to)[index] = reinterpret_cast<const uint4*>(from)[index];
  }
  for (std::uint64_t index = vectors * kVectorBytes + first_index(); index < blocks.nbytes; index += grid_threads()) {
    to[index] = from[index];
  }
}

unsigned grid_for(const Blocks& blocks) {
  return static_cast<unsigned>(std::min(blocks.nbytes / (kVectorBytes * kThreads) + 1, kMaxGrid));
}

void launch_copy(const Blocks& blocks, const Targets& targets, void* stream) {
  copy_kernel<<<dim3(grid_for(blocks), blocks.count), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(blocks,
                                                                                                        targets);
  check(cudaGetLastError(), "launch a collective's copy");
}

// These are in the order of `Dtype`.
constexpr decltype(&reduce_kernel<float>) kReduceKernels[] = {
    reduce_kernel<std::uint8_t>,  reduce_kernel<std::int8_t>,  reduce_kernel<std::int16_t>,
    reduce_kernel<std::int32_t>,  reduce_kernel<std::int64_t>, reduce_kernel<__half>,
    reduce_kernel<__nv_bfloat16>, reduce_kernel<float>,        reduce_kernel<double>};

void launch_reduce(const Blocks& blocks, Reduction reduction, char* result, void* stream) {
  auto addresses = reinterpret_cast<std::uintptr_t>(result);
  for (unsigned block = 0; block < blocks.count; ++block) {
    addresses |= reinterpret_cast<std::uintptr_t>(blocks.data[block]);
  }
  const auto kernel = kReduceKernels[static_cast<std::size_t>(reduction.dtype)];
  kernel<<<grid_for(blocks), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(blocks, reduction.op, result,
                                                                               vectors_in(blocks, addresses));
  check(cudaGetLastError(), "launch a reduction");
}

void load_kernels() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, copy_kernel), "load a collective's copy");
  for (const auto kernel : kReduceKernels) check(cudaFuncGetAttributes(&attributes, kernel), "load a reduction");
}

const cuda::Preload preload(load_kernels);

void await_stream(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "run a collective's kernel");
}

}  // namespace

const Launchers* crossdock_collective_launchers() {
  static constexpr Launchers kLaunchers{launch_copy, launch_reduce, await_stream};
  return &kLaunchers;
}

}  // namespace crossdock::collectives
