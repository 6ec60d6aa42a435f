#pragma once

// The warp's size and its collective intrinsics. No other file names either, so a port to another GPU starts here.

namespace crossdock::warp {

/// The number of lanes (threads) in a warp. Host code needs it too, to size a warp's work.
inline constexpr int kSize = 32;

#ifdef __CUDACC__

/// A set of lanes, with one bit for each.
using LaneMask = unsigned;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

/// The calling thread's index within its warp.
__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kSize); }
/// The calling warp's index within its block.
__device__ __forceinline__ int index_in_block() { return static_cast<int>(threadIdx.x / kSize); }
__device__ __forceinline__ int count_in_block() { return static_cast<int>(blockDim.x / kSize); }

/// The lowest lane in `lanes`, or -1 if the set is empty.
__device__ __forceinline__ int first_lane(LaneMask lanes) { return __ffs(static_cast<int>(lanes)) - 1; }
__device__ __forceinline__ int count_lanes(LaneMask lanes) { return __popc(lanes); }

// Every lane of the warp must call the functions below together.

/// Returns the `value` of lane `source`.
template <class Value>
__device__ __forceinline__ Value shuffle(Value value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}
/// Returns the `value` of the lane that is `distance` below the caller, or the caller's own if there is no such lane.
template <class Value>
__device__ __forceinline__ Value shuffle_up(Value value, int distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}
/// Returns the `value` of lane `lane() ^ bits`.
template <class Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int bits) {
  return __shfl_xor_sync(kAllLanes, value, bits);
}

__device__ __forceinline__ bool all(bool condition) { return __all_sync(kAllLanes, condition) != 0; }
/// The lanes whose `condition` is true.
__device__ __forceinline__ LaneMask ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
/// The lanes whose `value` equals the caller's.
__device__ __forceinline__ LaneMask match(int value) { return __match_any_sync(kAllLanes, value); }
__device__ __forceinline__ int minimum(int value) { return __reduce_min_sync(kAllLanes, value); }
__device__ __forceinline__ unsigned sum(unsigned value) { return __reduce_add_sync(kAllLanes, value); }
/// Orders the warp's earlier memory accesses before its later ones.
__device__ __forceinline__ void sync() { __syncwarp(); }

#endif

}  // namespace crossdock::warp
