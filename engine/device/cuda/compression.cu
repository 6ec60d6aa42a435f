// The kernels that compress a scatter-gather list into a frame, and back. A warp takes one block at a time, and keeps
// it in shared memory. The frames are those of engine/compression, so either end may be a CPU.

#include <cuda_runtime.h>

#include <algorithm>

#include "engine/compression/lanes.h"
#include "engine/device/cuda/check.h"
#include "engine/device/cuda/kernels.h"
#include "engine/device/cuda/locate.h"
#include "engine/device/cuda/warp.h"

namespace crossdock::cuda {
namespace {

using namespace compression;

static_assert(kLanes == warp::kSize);
constexpr unsigned kWarps = 8;
constexpr unsigned kBytesOfLane = kBlockBytes / warp::kSize;

/// It holds a block's words, or its body.
struct alignas(16) BlockBuffer {
  std::uint32_t words[kBlockWords];

  __device__ char* bytes() { return reinterpret_cast<char*>(words); }
};

/// A lane's share of the lower or the upper halves of a block's words.
struct LaneHalves {
  Fields rows[kRows];
};

__device__ unsigned sum_over_warp(unsigned value) {
  for (int bits = 1; bits < warp::kSize; bits *= 2) value += warp::shuffle_xor(value, bits);
  return value;
}

__device__ unsigned sum_over_lower_lanes(unsigned value) {
  unsigned sum = value;
  for (int distance = 1; distance < warp::kSize; distance *= 2) {
    const unsigned below = warp::shuffle_up(sum, distance);
    if (warp::lane() >= distance) sum += below;
  }
  return sum - value;
}

/// Copies up to a block, with all loads before any store, to hide latency.
template <class Vector>
__device__ void copy_by_warp(char* to, const char* from, unsigned length) {
  constexpr unsigned kSteps = kBytesOfLane / sizeof(Vector);
  Vector loaded[kSteps];
#pragma unroll
  for (unsigned step = 0; step < kSteps; ++step) {
    const unsigned at = step * warp::kSize + warp::lane();
    if (at * sizeof(Vector) < length) loaded[step] = reinterpret_cast<const Vector*>(from)[at];
  }
#pragma unroll
  for (unsigned step = 0; step < kSteps; ++step) {
    const unsigned at = step * warp::kSize + warp::lane();
    if (at * sizeof(Vector) < length) reinterpret_cast<Vector*>(to)[at] = loaded[step];
  }
}

template <class Vector>
__device__ bool copy_if_aligned(char* to, const char* from, unsigned length) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | length) % sizeof(Vector) != 0)
    return false;
  for (unsigned at = 0; at < length / sizeof(Vector); ++at)
    reinterpret_cast<Vector*>(to)[at] = reinterpret_cast<const Vector*>(from)[at];
  return true;
}

/// Copies a block from the plan's memory into the buffer, or the other way. Unless the block is one aligned run, each
/// lane finds and copies a part of its own.
template <bool kIntoBuffer>
__device__ void copy_block(const CopyPlan& plan, std::uint64_t block, BlockBuffer& buffer) {
  const std::uint64_t* table = plan.table ? plan.table : plan.inline_table;
  const auto* patterns = reinterpret_cast<const TablePattern*>(plan.patterns_inline != 0 ? plan.inline_table : table);
  const std::uint64_t start = block * kBlockBytes;
  warp::sync();
  Run run = locate(table, patterns, plan.source_patterns, start);
  if (run.length >= kBlockBytes && reinterpret_cast<std::uintptr_t>(run.address) % sizeof(uint4) == 0) {
    copy_by_warp<uint4>(kIntoBuffer ? buffer.bytes() : run.address, kIntoBuffer ? run.address : buffer.bytes(),
                        kBlockBytes);
  } else {
    unsigned at = warp::lane() * kBytesOfLane;
    const unsigned end = at + kBytesOfLane;
    while (at < end && start + at < plan.nbytes) {
      run = locate(table, patterns, plan.source_patterns, start + at);
      const auto length = static_cast<unsigned>(min(run.length, std::uint64_t{end - at}));
      char* const to = kIntoBuffer ? buffer.bytes() + at : run.address;
      const char* const from = kIntoBuffer ? run.address : buffer.bytes() + at;
      if (!copy_if_aligned<uint4>(to, from, length) && !copy_if_aligned<std::uint16_t>(to, from, length))
        copy_if_aligned<char>(to, from, length);
      at += length;
    }
    for (; kIntoBuffer && at < end; ++at) buffer.bytes()[at] = 0;
  }
  warp::sync();
}

__device__ std::uint32_t checksum_of(const BlockBuffer& buffer, std::uint64_t block) {
  std::uint32_t sum = 0;
#pragma unroll
  for (unsigned step = 0; step < kBlockWords / kLanes; ++step) {
    const unsigned at = step * kLanes + warp::lane();
    sum += checksum_term(buffer.words[at], static_cast<std::uint32_t>(block) * kBlockWords + at);
  }
  return sum_over_warp(sum);
}

/// The calling lane's four bytes of the row or the plane at `offset`.
__device__ std::uint32_t& lane_at(char* body, unsigned offset) {
  return reinterpret_cast<std::uint32_t*>(body + offset)[warp::lane()];
}

__device__ std::uint32_t find_escapes(const LaneHalves& halves, const HalfCode& code) {
  std::uint32_t escaped = 0;
#pragma unroll
  for (unsigned row = 0; row < kRows; ++row)
    escaped |= escapes_in(distances_of(halves.rows[row].exponents, code), code, row);
  return escaped;
}

__device__ __forceinline__ HalfCode encode_halves(const LaneHalves& halves, char* body) {
  std::uint32_t maxima = 0;
#pragma unroll
  for (unsigned row = 0; row < kRows; ++row) {
    maxima = __vmaxu4(maxima, halves.rows[row].exponents);
    lane_at(body, row * kColumns) = halves.rows[row].rests;
  }
  const auto count_escapes = [&](const HalfCode& tried) { return sum_over_warp(__popc(find_escapes(halves, tried))); };
  const HalfCode code = choose_code(sum_over_warp(__vsadu4(maxima, 0)), count_escapes);
  if (code.bits == kPlainBits) {
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) lane_at(body, HalfCode::plane_offset(row)) = halves.rows[row].exponents;
    return code;
  }

  const std::uint32_t escaped = find_escapes(halves, code);
  for (unsigned bit = 0; bit < code.bits; ++bit) {
    std::uint32_t plane = escaped;
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row)
      plane |= move_bit(distances_of(halves.rows[row].exponents, code), bit, row);
    lane_at(body, HalfCode::plane_offset(bit)) = plane;
  }
  char* next = body + code.escapes_offset() + sum_over_lower_lanes(__popc(escaped));
#pragma unroll
  for (unsigned bit = 0; bit < 4 * kRows; ++bit) {
    if ((escaped >> bit & 1) != 0) *next++ = static_cast<char>(halves.rows[bit % kRows].exponents >> (bit / kRows * 8));
  }
  const unsigned padding = code.escapes_offset() + code.escapes + warp::lane();
  if (padding < code.nbytes()) body[padding] = 0;
  return code;
}

__device__ __forceinline__ bool decode_halves(const HalfCode code, char* body, LaneHalves& halves) {
#pragma unroll
  for (unsigned row = 0; row < kRows; ++row) {
    halves.rows[row] = {code.bits == kPlainBits ? lane_at(body, HalfCode::plane_offset(row)) : 0,
                        lane_at(body, row * kColumns)};
  }
  if (code.bits == kPlainBits) return true;

  std::uint32_t escaped = ~0U;
  for (unsigned bit = 0; bit < code.bits; ++bit) {
    const std::uint32_t plane = lane_at(body, HalfCode::plane_offset(bit));
    escaped &= plane;
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) halves.rows[row].exponents |= move_bit(plane, row, bit);
  }
#pragma unroll
  for (Fields& row : halves.rows) row.exponents = add_to_bytes(row.exponents, code.base);

  if (sum_over_warp(__popc(escaped)) != code.escapes) return false;
  const char* next = body + code.escapes_offset() + sum_over_lower_lanes(__popc(escaped));
#pragma unroll
  for (unsigned bit = 0; bit < 4 * kRows; ++bit) {
    const unsigned shift = bit / kRows * 8;
    std::uint32_t& exponents = halves.rows[bit % kRows].exponents;
    if ((escaped >> bit & 1) != 0)
      exponents = blend(0xFFU << shift, std::uint32_t{static_cast<std::uint8_t>(*next++)} << shift, exponents);
  }
  return true;
}

__device__ std::uint64_t first_block() { return std::uint64_t{blockIdx.x} * kWarps + warp::index_in_block(); }

/// Each block takes the next free place in the frame. A block that does not fit gets only its entry in the index.
__global__ void __launch_bounds__(kWarps* warp::kSize)
    compress_blocks(const __grid_constant__ CopyPlan plan, char* frame, std::uint64_t capacity, unsigned* body_bytes) {
  __shared__ BlockBuffer buffers[kWarps];
  BlockBuffer& buffer = buffers[warp::index_in_block()];
  for (std::uint64_t block = first_block(); block < blocks_in(plan.nbytes); block += gridDim.x * kWarps) {
    copy_block<true>(plan, block, buffer);
    BlockEntry entry{0, checksum_of(buffer, block)};
    LaneHalves lower;
    LaneHalves upper;
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row)
      split(buffer.words + row * kColumns + warp::lane(), lower.rows[row], upper.rows[row]);
    warp::sync();
    entry.halves[0] = encode_halves(lower, buffer.bytes());
    entry.halves[1] = encode_halves(upper, buffer.bytes() + entry.halves[0].nbytes());
    warp::sync();

    if (warp::lane() == 0) {
      entry.offset = static_cast<std::uint32_t>(index_bytes(plan.nbytes)) + atomicAdd(body_bytes, entry.nbytes());
      reinterpret_cast<BlockEntry*>(frame)[block] = entry;
    }
    const std::uint64_t offset = warp::shuffle(entry.offset, 0);
    if (offset + entry.nbytes() <= capacity) copy_by_warp<uint2>(frame + offset, buffer.bytes(), entry.nbytes());
  }
}

/// The host has checked the index. Only blocks whose checksums match are stored.
__global__ void __launch_bounds__(kWarps* warp::kSize)
    decompress_blocks(const __grid_constant__ CopyPlan plan, const char* frame, std::uint64_t* damaged) {
  __shared__ BlockBuffer buffers[kWarps];
  BlockBuffer& buffer = buffers[warp::index_in_block()];
  for (std::uint64_t block = first_block(); block < blocks_in(plan.nbytes); block += gridDim.x * kWarps) {
    const BlockEntry entry = reinterpret_cast<const BlockEntry*>(frame)[block];
    copy_by_warp<uint2>(buffer.bytes(), frame + entry.offset, entry.nbytes());
    warp::sync();
    LaneHalves lower;
    LaneHalves upper;
    const bool decoded = decode_halves(entry.halves[0], buffer.bytes(), lower) &&
                         decode_halves(entry.halves[1], buffer.bytes() + entry.halves[0].nbytes(), upper);
    warp::sync();
    if (decoded) {
#pragma unroll
      for (unsigned row = 0; row < kRows; ++row)
        join(lower.rows[row], upper.rows[row], buffer.words + row * kColumns + warp::lane());
    }
    if (!decoded || checksum_of(buffer, block) != entry.checksum) {
      *damaged = 1;
      return;
    }
    copy_block<false>(plan, block, buffer);
  }
}

unsigned thread_blocks_for(const CopyPlan& plan, unsigned sms) {
  const std::uint64_t wanted = (blocks_in(plan.nbytes) + kWarps - 1) / kWarps;
  return static_cast<unsigned>(std::min<std::uint64_t>(wanted, sms > 0 ? sms : 1U << 20));
}

}  // namespace

void load_compression_kernels() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, compress_blocks), "load the compression kernels");
  check(cudaFuncGetAttributes(&attributes, decompress_blocks), "load the compression kernels");
}

void launch_compress(const CopyPlan& plan, std::span<char> frame, unsigned* counter, unsigned sms, CUstream stream) {
  compress_blocks<<<thread_blocks_for(plan, sms), kWarps * warp::kSize, 0, stream>>>(plan, frame.data(), frame.size(),
                                                                                     counter);
  check(cudaPeekAtLastError(), "launch the kernel that compresses");
}

void launch_decompress(const CopyPlan& plan, const char* frame, std::uint64_t* damaged, unsigned sms, CUstream stream) {
  decompress_blocks<<<thread_blocks_for(plan, sms), kWarps * warp::kSize, 0, stream>>>(plan, frame, damaged);
  check(cudaPeekAtLastError(), "launch the kernel that decompresses");
}

}  // namespace crossdock::cuda
