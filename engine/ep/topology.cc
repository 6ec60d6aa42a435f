#include "engine/ep/topology.h"

#include <algorithm>
#include <utility>

namespace crossdock::ep {
namespace {

template <class Condition>
int count_below(int end, const Condition& condition) {
  int count = 0;
  for (int index = 0; index < end; ++index) count += condition(index) ? 1 : 0;
  return count;
}

}  // namespace

Topology::Topology(std::vector<int> nodes, std::vector<int> domains)
    : nodes_(std::move(nodes)),
      domains_(std::move(domains)),
      ranks_by_node_(static_cast<std::size_t>(std::ranges::max(nodes_)) + 1) {
  for (int rank = 0; rank < ranks(); ++rank) ranks_by_node_[static_cast<std::size_t>(node_of(rank))].push_back(rank);
}

int Topology::gateway(int source, int node) const {
  return ranks_of(node)[static_cast<std::size_t>(source) % ranks_of(node).size()];
}

int Topology::mapped_ranks(int rank, int end) const {
  return count_below(end, [&](int other) { return !are_far(rank, other); });
}

int Topology::far_nodes(int rank, int end) const {
  return count_below(end, [&](int node) { return are_far(rank, ranks_of(node).front()); });
}

int Topology::served_sources(int rank, int end) const {
  return count_below(end, [&](int source) { return serves(rank, source); });
}

}  // namespace crossdock::ep
