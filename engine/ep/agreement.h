#pragma once

// How ranks come to one view of their group, or all fail for one reason.

#include <functional>
#include <string>
#include <vector>

#include "engine/ep/experts.h"
#include "engine/ep/format.h"

namespace crossdock::ep {

/// Each rank runs `make` and gets every rank's result. If it throws on any rank, all throw, naming that rank.
std::vector<std::string> exchange(const AllGather& all_gather, int rank, const std::function<std::string()>& make);

/// Returns the number of ranks. Throws, naming the field, if options are wrong or differ.
int agree(const ExpertOptions& options, const AllGather& all_gather);

void require_within(const char* name, std::int64_t value, std::int64_t least, std::int64_t most);
void require_experts_divide(std::int64_t experts, std::int64_t ranks);
Element element_named(const std::string& dtype);

/// Numbers each rank's node, in the order of their first ranks. `reaches[a][b]` has a bit for each kind of b's memory
/// that a can map; within a node, all ranks have all the `needed` bits for each other.
std::vector<int> group_into_nodes(const std::vector<std::string>& reaches, char needed);

}  // namespace crossdock::ep
