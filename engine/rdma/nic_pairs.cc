#include "engine/rdma/nic_pairs.h"

#include <algorithm>

#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

/// Some of one side's NICs.
struct Side {
  std::vector<NicAddress> addresses;
  std::vector<std::uint8_t> indexes;
};

Side nearest(std::span<const NicAddress> all, const Distances& distances) {
  Side side;
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (distances[index] > std::ranges::min(std::span(distances).first(all.size()))) continue;
    side.addresses.push_back(all[index]);
    side.indexes.push_back(static_cast<std::uint8_t>(index));
  }
  return side;
}

// Both ways, so that the side with more NICs uses them all.
void add_mates(std::set<NicPair>& pairs, const Side& ours, const Side& theirs) {
  for (std::size_t index = 0; index < ours.indexes.size(); ++index) {
    const int mate = mate_of(ours.addresses, index, theirs.addresses);
    if (mate >= 0) pairs.insert({ours.indexes[index], theirs.indexes[static_cast<std::size_t>(mate)]});
  }
  for (std::size_t index = 0; index < theirs.indexes.size(); ++index) {
    const int mate = mate_of(theirs.addresses, index, ours.addresses);
    if (mate >= 0) pairs.insert({ours.indexes[static_cast<std::size_t>(mate)], theirs.indexes[index]});
  }
}

}  // namespace

NicAddress NicAddress::read(Reader& in) {
  return {printable(in.text(limits::kNameBytes)), in.get<std::uint8_t>(), in.get<std::uint64_t>()};
}

int mate_of(std::span<const NicAddress> ours, std::size_t index, std::span<const NicAddress> theirs) {
  for (const bool same_network : {true, false}) {
    const auto is_alike = [&](const NicAddress& other) {
      return other.family == ours[index].family && (!same_network || other.network == ours[index].network);
    };
    std::vector<int> alike;
    for (int other = 0; other < std::ssize(theirs); ++other) {
      if (is_alike(theirs[static_cast<std::size_t>(other)])) alike.push_back(other);
    }
    const auto position = static_cast<std::size_t>(std::ranges::count_if(ours.first(index), is_alike));
    if (!alike.empty()) return alike[position % alike.size()];
  }
  return -1;
}

std::set<NicPair> pairs_for(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                            const Affinity& affinity) {
  std::set<NicPair> pairs;
  add_mates(pairs, nearest(ours, affinity.ours), nearest(theirs, affinity.theirs));
  add_mates(pairs, nearest(ours, {}), nearest(theirs, {}));
  return pairs;
}

}  // namespace crossdock
