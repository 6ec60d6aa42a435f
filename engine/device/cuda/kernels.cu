// The kernels that copy between two scatter-gather lists, and that apply an atomic.

#include <cuda_runtime.h>

#include <algorithm>

#include "engine/device/cuda/check.h"
#include "engine/device/cuda/kernels.h"
#include "engine/device/cuda/locate.h"
#include "engine/device/cuda/warp.h"

namespace crossdock::cuda {
namespace {

constexpr unsigned kLoadsInFlight = 8;
// A larger block would leave each thread too few registers to hold its loads.
constexpr unsigned kLargestBlock = 512;

/// The two addresses must be equal modulo the size of a Vector. All loads are issued before any store, to hide latency.
template <class Vector>
__device__ void copy_as(char* to, const char* from, unsigned length, unsigned lane) {
  const unsigned head = min(length, static_cast<unsigned>(-reinterpret_cast<std::uintptr_t>(to) % sizeof(Vector)));
  const unsigned words = (length - head) / sizeof(Vector);
  const unsigned tail = head + words * sizeof(Vector);
  const auto* source = reinterpret_cast<const Vector*>(from + head);
  auto* target = reinterpret_cast<Vector*>(to + head);
  for (unsigned first = lane; first < words; first += warp::kSize * kLoadsInFlight) {
    Vector loaded[kLoadsInFlight];
#pragma unroll
    for (unsigned step = 0; step < kLoadsInFlight; ++step) {
      if (first + step * warp::kSize < words) loaded[step] = __ldcg(source + first + step * warp::kSize);
    }
#pragma unroll
    for (unsigned step = 0; step < kLoadsInFlight; ++step) {
      if (first + step * warp::kSize < words) __stcg(target + first + step * warp::kSize, loaded[step]);
    }
  }
  if (lane < head) to[lane] = from[lane];
  if (tail + lane < length) to[tail + lane] = from[tail + lane];
}

__device__ void copy_run(char* to, const char* from, unsigned length, unsigned lane) {
  const std::uintptr_t skew = reinterpret_cast<std::uintptr_t>(to) ^ reinterpret_cast<std::uintptr_t>(from);
  if (skew % 16 == 0) {
    copy_as<uint4>(to, from, length, lane);
  } else if (skew % 4 == 0) {
    copy_as<std::uint32_t>(to, from, length, lane);
  } else if (skew % 2 == 0) {
    copy_as<std::uint16_t>(to, from, length, lane);
  } else {
    copy_as<std::uint8_t>(to, from, length, lane);
  }
}

/// Copies a whole tile, given one cell from each lane. Returns false, having copied nothing, unless every cell is
/// contiguous and aligned.
__device__ bool copy_cells(const Run& to, const Run& from, unsigned cell_bytes, unsigned lane) {
  const auto target = reinterpret_cast<std::uintptr_t>(to.address);
  const auto source = reinterpret_cast<std::uintptr_t>(from.address);
  if (!warp::all(min(to.length, from.length) >= cell_bytes && (target | source) % sizeof(uint4) == 0)) {
    return false;
  }
  const unsigned words = cell_bytes / sizeof(uint4);
  const unsigned shift = __ffs(words) - 1;
  const auto word_of = [&](std::uintptr_t cell, unsigned step) {
    const unsigned word = step * warp::kSize + lane;
    return reinterpret_cast<uint4*>(warp::shuffle(cell, word >> shift)) + (word & (words - 1));
  };
  for (unsigned first = 0; first < words; first += kLoadsInFlight) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (unsigned step = 0; step < kLoadsInFlight; ++step) {
      if (first + step < words) loaded[step] = __ldcg(word_of(source, first + step));
    }
#pragma unroll
    for (unsigned step = 0; step < kLoadsInFlight; ++step) {
      if (first + step < words) __stcg(word_of(target, first + step), loaded[step]);
    }
  }
  return true;
}

/// The bytes are cut into tiles of equal size. Each warp takes tiles, and looks up their addresses on both sides.
template <bool kByCells>
__global__ void __launch_bounds__(kLargestBlock, 1) gather_scatter(const __grid_constant__ CopyPlan plan) {
  const std::uint64_t* table = plan.table ? plan.table : plan.inline_table;
  const auto* sources = reinterpret_cast<const TablePattern*>(plan.patterns_inline != 0 ? plan.inline_table : table);
  const TablePattern* targets = sources + plan.source_patterns;
  const std::uint64_t warp_in_grid = (std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) / warp::kSize;
  const std::uint64_t grid_stride = std::uint64_t{gridDim.x} * (blockDim.x / warp::kSize) * plan.tile_bytes;

  for (std::uint64_t tile = warp_in_grid * plan.tile_bytes; tile < plan.nbytes; tile += grid_stride) {
    const std::uint64_t end = min(tile + plan.tile_bytes, plan.nbytes);
    if (kByCells && end - tile == plan.tile_bytes) {
      const unsigned lane = warp::lane();
      const std::uint64_t cell = tile + lane * plan.cell_bytes;
      const Run from = locate(table, sources, plan.source_patterns, cell);
      if (copy_cells(locate(table, targets, plan.target_patterns, cell), from, plan.cell_bytes, lane)) continue;
    }
    for (std::uint64_t position = tile; position < end;) {
      const Run from = locate(table, sources, plan.source_patterns, position);
      const Run to = locate(table, targets, plan.target_patterns, position);
      const auto length = static_cast<unsigned>(min(min(from.length, to.length), end - position));
      copy_run(to.address, from.address, length, warp::lane());
      position += length;
    }
  }
}

__global__ void apply_atomic(Atomic atomic, unsigned long long* word, std::uint64_t* old_word) {
  *old_word = atomic.kind == Atomic::Kind::add ? atomicAdd_system(word, atomic.operand)
                                               : atomicCAS_system(word, atomic.expected, atomic.operand);
}

}  // namespace

void load_kernels() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, gather_scatter<false>), "load the copy kernel");
  check(cudaFuncGetAttributes(&attributes, gather_scatter<true>), "load the copy kernel");
  check(cudaFuncGetAttributes(&attributes, apply_atomic), "load the atomic kernel");
}

void launch_copy(const CopyPlan& plan, unsigned sms, CUstream stream) {
  // Under a cap, one large block takes each SM. Otherwise small ones balance better.
  const unsigned threads = sms > 0 ? kLargestBlock : 128;
  const std::uint64_t block_bytes = std::uint64_t{threads / warp::kSize} * plan.tile_bytes;
  const std::uint64_t wanted = (plan.nbytes + block_bytes - 1) / block_bytes;
  const auto blocks = static_cast<unsigned>(std::min<std::uint64_t>(wanted, sms > 0 ? sms : 1U << 20));
  (plan.cell_bytes != 0 ? gather_scatter<true> : gather_scatter<false>)<<<blocks, threads, 0, stream>>>(plan);
  check(cudaPeekAtLastError(), "launch the copy kernel");
}

void launch_atomic(const Atomic& atomic, std::uint64_t address, std::uint64_t* old_word, CUstream stream) {
  apply_atomic<<<1, 1, 0, stream>>>(atomic, reinterpret_cast<unsigned long long*>(address), old_word);
  check(cudaPeekAtLastError(), "launch the atomic kernel");
}

}  // namespace crossdock::cuda
