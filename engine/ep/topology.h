#pragma once

// Which ranks share a node, and which carry messages between nodes.

#include <vector>

namespace crossdock::ep {

/// Two ranks that map each other's arenas are near each other. Any others are far.
class Topology {
 public:
  /// `domains` numbers the sets of ranks that are near each other. Each is a node, or else has only nodes of one rank.
  Topology(std::vector<int> nodes, std::vector<int> domains);

  const std::vector<int>& nodes() const { return nodes_; }
  int ranks() const { return static_cast<int>(nodes_.size()); }
  int node_count() const { return static_cast<int>(ranks_by_node_.size()); }
  int node_of(int rank) const { return nodes_[static_cast<std::size_t>(rank)]; }
  bool are_far(int one, int other) const {
    return domains_[static_cast<std::size_t>(one)] != domains_[static_cast<std::size_t>(other)];
  }
  /// Whether the rank passes on far ranks' tokens to others of its node, and adds up their sums.
  bool is_gateway(int rank) const { return node_count() > 1 && ranks_of(node_of(rank)).size() > 1; }
  /// The rank of that node which receives the source's tokens, and returns their sums.
  int gateway(int source, int node) const;
  bool serves(int rank, int source) const { return are_far(rank, source) && gateway(source, node_of(rank)) == rank; }
  /// Whether messages pass between the two. They pass only between a rank and its gateways.
  bool are_linked(int one, int other) const { return serves(one, other) || serves(other, one); }

  // Each of these counts something for one rank. Given `end`, it counts only below that rank or node, and so numbers
  // it.
  int mapped_ranks(int rank) const { return mapped_ranks(rank, ranks()); }
  int mapped_ranks(int rank, int end) const;
  int far_nodes(int rank) const { return far_nodes(rank, node_count()); }
  int far_nodes(int rank, int end) const;
  int served_sources(int rank) const { return served_sources(rank, ranks()); }
  int served_sources(int rank, int end) const;

 private:
  const std::vector<int>& ranks_of(int node) const { return ranks_by_node_[static_cast<std::size_t>(node)]; }

  std::vector<int> nodes_;
  std::vector<int> domains_;
  std::vector<std::vector<int>> ranks_by_node_;
};

}  // namespace crossdock::ep
