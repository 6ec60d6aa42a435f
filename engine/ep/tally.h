#pragma once

// Where one rank's tokens are bound. It needs no group.

#include <cstdint>

#include "crossdock/api.h"
#include "engine/ep/format.h"

namespace crossdock::ep {

struct Tally {
  const std::int64_t* experts;  ///< By token and k. An id that names no expert counts for nothing.
  std::int64_t tokens;
  std::int64_t top_k;
  int num_experts;
  int ranks;
  /// These are filled.
  bool* in_rank;  ///< By token and rank.
  int* per_rank;
  int* per_expert;
  std::int64_t* counted;  ///< A copy of `experts`, with -1 for what counts for nothing.

  /// Returns the entry's expert, or -1, and notes its rank.
  CROSSDOCK_ANYWHERE int enter(std::int64_t token, std::int64_t expert) const {
    if (expert < 0 || expert >= num_experts) return -1;
    in_rank[token * ranks + static_cast<int>(expert) / (num_experts / ranks)] = true;
    return static_cast<int>(expert);
  }
};

/// On the host if `device` is negative; else as one kernel on `stream`. Throws std::invalid_argument.
CROSSDOCK_API void count_up(const Tally& tally, int device, void* stream);

/// The entry point of the CUDA module, as those of launch.h.
extern "C" CROSSDOCK_API void crossdock_launch_tally(const Tally& tally, void* stream);

}  // namespace crossdock::ep
