#pragma once

// The collective steps of set-up. After each, either all ranks have the same view of the group, or all have thrown the
// same error.

#include <functional>
#include <string>
#include <vector>

#include "engine/ep/options.h"

namespace crossdock::ep {

/// Runs `make` on each rank, and returns every rank's result. If it throws on any rank, all throw, naming that rank.
std::vector<std::string> exchange(const AllGather& all_gather, int rank, const std::function<std::string()>& make);

/// Throws std::invalid_argument, naming the field, if any rank's options are invalid or differ from another's.
void agree_on_options(const GroupOptions& options, const AllGather& all_gather);

/// Returns each rank's node. Nodes are numbered in the order of their first ranks. `can_map[a][b]` is not 0 if a can
/// map b's memory. Within a node, all ranks can map each other's.
std::vector<int> group_into_nodes(const std::vector<std::string>& can_map);

}  // namespace crossdock::ep
