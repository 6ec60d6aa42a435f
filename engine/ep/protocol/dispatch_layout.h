#pragma once

// The arguments of DeepEP's `get_dispatch_layout`, which counts where one rank's tokens are going. It needs no group.

#include "engine/ep/protocol/shape.h"

namespace crossdock::ep {

struct DispatchLayout {
  const std::int64_t* experts;  ///< Indexed by token and k. An id that names no expert is ignored.
  std::int64_t tokens;
  std::int64_t top_k;
  int num_experts;
  int ranks;

  // The outputs.
  bool* in_rank;                ///< Indexed by token and rank: whether the token goes to that rank.
  int* per_rank;                ///< The tokens for each rank.
  int* per_expert;              ///< The entries for each expert.
  std::int64_t* valid_experts;  ///< A copy of `experts`, with -1 in place of each ignored id.

  /// Marks the token as going to the expert's rank. Returns the expert, or -1 if the id is ignored.
  CROSSDOCK_HOST_DEVICE int add_entry(std::int64_t token, std::int64_t expert) const {
    if (expert < 0 || expert >= num_experts) return -1;
    in_rank[token * ranks + static_cast<int>(expert) / (num_experts / ranks)] = true;
    return static_cast<int>(expert);
  }
};

}  // namespace crossdock::ep
