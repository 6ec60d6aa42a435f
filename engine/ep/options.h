#pragma once

// What a caller chooses for a whole group, and for each call. docs/experts.md describes the options.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock::ep {

struct GroupOptions {
  int rank = 0;

  // All ranks must agree on these, and on whether `place` is a GPU.
  /// The group has room for the next multiple of the ranks. A call's Routing must give such a multiple.
  std::int64_t num_experts = 0;
  std::int64_t hidden = 0;
  std::string dtype = "bfloat16";  ///< Or "float16", or "float32".
  /// If set, this sizes the rows, and `hidden` and `dtype` are unused. It suits a caller whose calls differ in both.
  std::optional<std::int64_t> row_bytes;
  std::int64_t top_k = 0;
  std::int64_t max_tokens = 0;
  std::int64_t align = 1;
  bool fp8 = false;
  bool expand = true;
  bool mask_failures = false;
  std::optional<std::int64_t> pool_bytes;
  std::optional<std::int64_t> buffer_bytes;  ///< The most memory for rows on their way. Larger calls are streamed.
  std::int64_t slab_tokens = 0;  ///< The most rows of one rank in a call with slabs. Such calls are never streamed.
  /// Where the messages between nodes are kept: "host" or "gpu". By default they are on the GPUs if NICs reach those.
  std::optional<std::string> relay;

  // Ranks may differ in these.
  Place place;
  std::optional<std::int64_t> max_sms;
  std::string node;  ///< Ranks with different labels never map each other's memory.
  EndpointOptions endpoint;
  /// How long to wait for a rank that still answers heartbeats, if that is longer than the endpoint's timeout. With
  /// `mask_failures` it applies only to `regroup`.
  std::optional<Duration> late_timeout;
  /// What the caller has found wrong with its own arguments. Every rank then throws this, instead of waiting for a rank
  /// that never comes.
  std::string argument_error;
};

/// The routing of one dispatch and its combines. All ranks must give the same, within the limits of the GroupOptions.
struct Routing {
  std::int64_t num_experts = 0;
  std::int64_t top_k = 0;
  std::int64_t max_tokens = 0;
  bool expand = true;
  std::int64_t align = 1;
  bool slabs = false;  ///< Each expert gets a slab of `ranks * max_tokens` rows, however many tokens arrive.
};

/// Gives this rank's bytes to all ranks, and returns every rank's, in rank order.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

}  // namespace crossdock::ep
