#include "engine/rdma/nic_pairs.h"

#include <algorithm>

#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

/// Some of one endpoint's NICs, with their indexes among all of its NICs.
struct NicSubset {
  std::vector<NicAddress> addresses;
  std::vector<std::uint8_t> indexes;
};

NicSubset nearest(std::span<const NicAddress> all, const Distances& distances) {
  NicSubset subset;
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (distances[index] > std::ranges::min(std::span(distances).first(all.size()))) continue;
    subset.addresses.push_back(all[index]);
    subset.indexes.push_back(static_cast<std::uint8_t>(index));
  }
  return subset;
}

// Matches are sought in both directions, so that the side with more NICs uses them all.
void add_matches(std::set<NicPair>& pairs, const NicSubset& ours, const NicSubset& theirs) {
  for (std::size_t index = 0; index < ours.indexes.size(); ++index) {
    const int match = matching_nic(ours.addresses, index, theirs.addresses);
    if (match >= 0) pairs.insert({ours.indexes[index], theirs.indexes[static_cast<std::size_t>(match)]});
  }
  for (std::size_t index = 0; index < theirs.indexes.size(); ++index) {
    const int match = matching_nic(theirs.addresses, index, ours.addresses);
    if (match >= 0) pairs.insert({ours.indexes[static_cast<std::size_t>(match)], theirs.indexes[index]});
  }
}

}  // namespace

NicAddress NicAddress::read(Reader& in) {
  return {printable(in.text(limits::kNameBytes)), in.get<std::uint8_t>(), in.get<std::uint64_t>()};
}

void write_nic_addresses(Writer& out, const std::vector<NicAddress>& addresses) {
  out.count(addresses.size());
  for (const NicAddress& address : addresses) address.write(out);
}

std::vector<NicAddress> read_nic_addresses(Reader& in) {
  std::vector<NicAddress> addresses(in.count(kMaxNics));
  if (addresses.empty()) throw Malformed("it lists no NIC");
  for (NicAddress& address : addresses) address = NicAddress::read(in);
  return addresses;
}

int matching_nic(std::span<const NicAddress> ours, std::size_t index, std::span<const NicAddress> theirs) {
  for (const bool same_network : {true, false}) {
    const auto is_candidate = [&](const NicAddress& other) {
      return other.family == ours[index].family && (!same_network || other.network == ours[index].network);
    };
    std::vector<int> candidates;
    for (int other = 0; other < std::ssize(theirs); ++other) {
      if (is_candidate(theirs[static_cast<std::size_t>(other)])) candidates.push_back(other);
    }
    const auto position = static_cast<std::size_t>(std::ranges::count_if(ours.first(index), is_candidate));
    if (!candidates.empty()) return candidates[position % candidates.size()];
  }
  return -1;
}

std::set<NicPair> pairs_for(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                            const Affinity& affinity) {
  std::set<NicPair> pairs;
  add_matches(pairs, nearest(ours, affinity.ours), nearest(theirs, affinity.theirs));
  add_matches(pairs, nearest(ours, {}), nearest(theirs, {}));
  return pairs;
}

}  // namespace crossdock
