#include "engine/ep/dispatch_layout.h"

#include <algorithm>

#include "engine/device/gpu.h"
#include "engine/ep/checks.h"
#include "engine/ep/gpu_entry.h"

namespace crossdock::ep {
namespace {

void count_on_host(const DispatchLayout& layout) {
  std::fill_n(layout.in_rank, layout.tokens * layout.ranks, false);
  std::fill_n(layout.per_rank, layout.ranks, 0);
  std::fill_n(layout.per_expert, layout.num_experts, 0);
  for (std::int64_t token = 0; token < layout.tokens; ++token) {
    for (std::int64_t k = 0; k < layout.top_k; ++k) {
      const int expert = layout.add_entry(token, layout.experts[token * layout.top_k + k]);
      layout.valid_experts[token * layout.top_k + k] = expert;
      if (expert >= 0) ++layout.per_expert[expert];
    }
    for (int rank = 0; rank < layout.ranks; ++rank)
      layout.per_rank[rank] += layout.in_rank[token * layout.ranks + rank] ? 1 : 0;
  }
}

}  // namespace

void compute_dispatch_layout(const DispatchLayout& layout, int device, void* stream) {
  require_within("the number of ranks", layout.ranks, 1, kMaxRanks);
  require_within("num_experts", layout.num_experts, 1, kMaxExperts);
  require_experts_divide(layout.num_experts, layout.ranks);
  require_within("the number of tokens", layout.tokens, 0,
                 0x7fffffff / std::max<std::int64_t>(layout.top_k, layout.ranks));
  if (device < 0) return count_on_host(layout);
  const auto bound = gpu().bind_thread(device);
  static auto* const launch = CROSSDOCK_GPU_ENTRY(crossdock_launch_dispatch_layout);
  launch(layout, stream);
}

}  // namespace crossdock::ep
