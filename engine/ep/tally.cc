#include "engine/ep/tally.h"

#include <algorithm>
#include <stdexcept>

#include "engine/device/gpu.h"
#include "engine/ep/agreement.h"
#include "engine/os/module.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

void count_on_host(const Tally& tally) {
  std::fill_n(tally.in_rank, tally.tokens * tally.ranks, false);
  std::fill_n(tally.per_rank, tally.ranks, 0);
  std::fill_n(tally.per_expert, tally.num_experts, 0);
  for (std::int64_t token = 0; token < tally.tokens; ++token) {
    for (std::int64_t k = 0; k < tally.top_k; ++k) {
      const int expert = tally.enter(token, tally.experts[token * tally.top_k + k]);
      tally.counted[token * tally.top_k + k] = expert;
      if (expert >= 0) ++tally.per_expert[expert];
    }
    for (int rank = 0; rank < tally.ranks; ++rank)
      tally.per_rank[rank] += tally.in_rank[token * tally.ranks + rank] ? 1 : 0;
  }
}

}  // namespace

void count_up(const Tally& tally, int device, void* stream) {
  require_within("the number of ranks", tally.ranks, 1, kMaxRanks);
  require_within("num_experts", tally.num_experts, 1, kMaxExperts);
  if (tally.num_experts % tally.ranks != 0) {
    throw std::invalid_argument(
        fmt::format("num_experts, {}, must be a multiple of the {} ranks", tally.num_experts, tally.ranks));
  }
  require_within("the number of tokens", tally.tokens, 0,
                 0x7fffffff / std::max<std::int64_t>(tally.top_k, tally.ranks));
  if (device < 0) return count_on_host(tally);
  const auto bound = gpu().bind_thread(device);
  static auto* const launch =
      reinterpret_cast<decltype(crossdock_launch_tally)*>(os::module_entry(kGpuModule, "crossdock_launch_tally"));
  launch(tally, stream);
}

}  // namespace crossdock::ep
