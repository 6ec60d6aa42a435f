#include "engine/ep/agreement.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "crossdock/version.h"
#include "engine/ep/checks.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

// The first byte of what a rank gives to an exchange is one of these two, or a Fault.
constexpr char kOk = 0;
constexpr char kBadArgument = 127;
constexpr std::int64_t kMaxInt = 0x7fffffff;

/// The names and values that all ranks must agree on, as the user would write them in Python.
std::vector<std::pair<const char*, std::string>> fields_of(const GroupOptions& options) {
  const auto flag = [](bool value) { return value ? "True" : "False"; };
  return {{"crossdock's wire version", fmt::to_string(kWireVersion)},
          {"num_experts", fmt::to_string(options.num_experts)},
          {"hidden", fmt::to_string(options.hidden)},
          {"row_bytes", options.row_bytes ? fmt::to_string(*options.row_bytes) : "None"},
          {"top_k", fmt::to_string(options.top_k)},
          {"max_tokens", fmt::to_string(options.max_tokens)},
          {"dtype", printable(options.dtype)},
          {"device", options.place.on_gpu() ? "cuda" : "cpu"},
          {"align", fmt::to_string(options.align)},
          {"fp8", flag(options.fp8)},
          {"expand", flag(options.expand)},
          {"mask_failures", flag(options.mask_failures)},
          {"buffer_bytes", options.buffer_bytes ? fmt::to_string(*options.buffer_bytes) : "None"},
          {"slab_tokens", fmt::to_string(options.slab_tokens)},
          {"relay", printable(options.relay.value_or("None"))},
          {"pool_bytes", options.pool_bytes ? fmt::to_string(*options.pool_bytes) : "None"}};
}

void check_options(const GroupOptions& options) {
  if (!options.argument_error.empty()) throw std::invalid_argument(options.argument_error);
  require_within("num_experts", options.num_experts, 1, kMaxExperts);
  if (options.row_bytes) {
    require_within("the bytes of a row", *options.row_bytes, 1, 1 << 25);
  } else {
    require_within("hidden", options.hidden, 1, 1 << 24);
  }
  require_within("top_k", options.top_k, 1, kMaxTopK);
  require_within("max_tokens", options.max_tokens, 1, 1 << 24);
  require_within("align", options.align, 1, kMaxAlign);
  require_within("max_sms", options.max_sms.value_or(1), 1, kMaxInt);
  require_within("pool_bytes", options.pool_bytes.value_or(0), 0, std::int64_t{1} << 44);
  require_within("buffer_bytes", options.buffer_bytes.value_or(0), 0, std::int64_t{1} << 44);
  require_within("slab_tokens", options.slab_tokens, 0, options.max_tokens);
  element_named(options.dtype);
  if (options.relay && *options.relay != "host" && (*options.relay != "gpu" || !options.place.on_gpu())) {
    throw std::invalid_argument(
        fmt::format("relay must be None, 'host', or on a GPU 'gpu', not '{}'", printable(*options.relay)));
  }
  if (options.place.kind == MemoryKind::pinned) throw std::invalid_argument("device must be the CPU or a GPU");
  if (options.align > 1 && !options.expand)
    throw std::invalid_argument("align needs expand=True, which groups rows by expert");
}

}  // namespace

std::vector<std::string> exchange(const AllGather& all_gather, int rank, const std::function<std::string()>& make) {
  std::string ours;
  try {
    ours = kOk + make();
  } catch (const std::invalid_argument& error) {
    ours = fmt::format("{}{}", kBadArgument, error.what());
  } catch (const Error& error) {
    ours = fmt::format("{}{}", static_cast<char>(error.fault()), error.what());
  } catch (const std::exception& error) {
    ours = fmt::format("{}{}", static_cast<char>(Fault::failed), error.what());
  }
  std::vector<std::string> all = all_gather(ours);
  if (rank < 0 || rank >= std::ssize(all) || all[static_cast<std::size_t>(rank)] != ours) {
    throw std::invalid_argument("the exchange didn't return this rank's bytes in this rank's place");
  }
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto code = static_cast<unsigned char>(all[index].empty() ? kBadArgument : all[index][0]);
    all[index].erase(0, 1);
    if (code == kOk) continue;
    const std::string message = fmt::format("on rank {}, {}", index, printable(all[index]));
    if (code > static_cast<unsigned char>(Fault::limit_exceeded)) throw std::invalid_argument(message);
    throw Error(static_cast<Fault>(code), message);
  }
  return all;
}

void agree_on_options(const GroupOptions& options, const AllGather& all_gather) {
  const auto fields = fields_of(options);
  const std::vector<std::string> all = exchange(all_gather, options.rank, [&] {
    check_options(options);
    std::string lines;
    for (const auto& [name, value] : fields) lines += value + '\n';
    return lines;
  });
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream firsts(all[0]);
    std::istringstream theirs(all[rank]);
    for (const auto& [name, ours] : fields) {
      std::string first;
      std::string other;
      std::getline(firsts, first);
      std::getline(theirs, other);
      if (first == other) continue;
      throw std::invalid_argument(fmt::format("the ranks disagree on {}: it is {} on rank 0 and {} on rank {}", name,
                                              printable(first), printable(other), rank));
    }
  }
  const std::int64_t ranks = std::ssize(all);
  require_within("the number of ranks", ranks, 1, kMaxRanks);
  require_within("num_experts, rounded up to a multiple of the ranks,", round_up(options.num_experts, ranks), 1,
                 kMaxExperts);
  if (ranks * options.max_tokens * options.top_k > kMaxInt / 4) {
    throw std::invalid_argument("max_tokens is too large: the ranks' tokens times top_k must stay below 2**29");
  }
}

std::vector<int> group_into_nodes(const std::vector<std::string>& can_map) {
  std::vector<std::vector<std::size_t>> members;
  std::vector<int> nodes;
  for (std::size_t rank = 0; rank < can_map.size(); ++rank) {
    const auto is_mutual = [&](std::size_t other) {
      return can_map[rank].at(other) != 0 && can_map[other].at(rank) != 0;
    };
    const auto node =
        std::ranges::find_if(members, [&](const auto& others) { return std::ranges::all_of(others, is_mutual); });
    nodes.push_back(static_cast<int>(node - members.begin()));
    (node == members.end() ? members.emplace_back() : *node).push_back(rank);
  }
  return nodes;
}

}  // namespace crossdock::ep
