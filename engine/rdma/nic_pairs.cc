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

NicSubset subset_of(std::span<const NicAddress> all, NicMask chosen) {
  NicSubset subset;
  for (std::size_t index = 0; index < all.size(); ++index) {
    if ((chosen & nic_bit(index)) == 0) continue;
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

NicMask nearest_nics(const Distances& distances, NicMask candidates) {
  NicMask nearest = 0;
  unsigned least = -1U;
  for (std::size_t index = 0; index < kMaxNics; ++index) {
    if ((candidates & nic_bit(index)) == 0 || distances[index] > least) continue;
    nearest = (distances[index] < least ? 0 : nearest) | nic_bit(index);
    least = distances[index];
  }
  return nearest;
}

NicAddress NicAddress::read(Reader& in) {
  return {printable(in.text(limits::kNameBytes)), in.get<std::uint8_t>(), in.get<std::uint64_t>(), in.flag()};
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

NicMask active_nics(std::span<const NicAddress> addresses) {
  NicMask active = 0;
  for (std::size_t index = 0; index < addresses.size(); ++index) active |= addresses[index].active ? nic_bit(index) : 0;
  return active;
}

int matching_nic(std::span<const NicAddress> ours, std::size_t index, std::span<const NicAddress> theirs) {
  if (!ours[index].active) return -1;
  for (const bool same_network : {true, false}) {
    const auto is_candidate = [&](const NicAddress& other) {
      return other.active && other.family == ours[index].family &&
             (!same_network || other.network == ours[index].network);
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
  const NicMask our_usable = active_nics(ours) & affinity.ours_usable;
  const NicMask their_usable = active_nics(theirs) & affinity.theirs_usable;
  std::set<NicPair> pairs;
  add_matches(pairs, subset_of(ours, nearest_nics(affinity.ours, our_usable)),
              subset_of(theirs, nearest_nics(affinity.theirs, their_usable)));
  // A NIC's match doesn't depend on which NICs this memory can use, because the network doesn't.
  add_matches(pairs, subset_of(ours, kAllNics), subset_of(theirs, kAllNics));
  std::erase_if(pairs, [&](NicPair pair) { return !affinity.allows(pair); });
  if (pairs.empty()) add_matches(pairs, subset_of(ours, our_usable), subset_of(theirs, their_usable));
  return pairs;
}

PairChoice choose_pairs(std::span<const NicAddress> ours, std::span<const NicAddress> theirs, const Affinity& affinity,
                        const std::function<bool(NicPair)>& has_failed) {
  std::set<NicPair> pairs = pairs_for(ours, theirs, affinity);
  PairChoice choice{.any_failed = std::erase_if(pairs, has_failed) > 0};
  unsigned least = -1U;
  for (const NicPair pair : pairs) least = std::min(least, affinity.cost(pair));
  const NicMask awaited = first_nics(theirs.size()) & ~active_nics(theirs) & affinity.theirs_usable;
  for (const NicPair pair : pairs) {
    if (affinity.cost(pair) > least) continue;
    choice.working.push_back(pair);
    choice.ours |= nic_bit(pair.ours);
    choice.theirs |= nic_bit(pair.theirs);
  }
  choice.awaits_their_port = (nearest_nics(affinity.theirs, awaited | choice.theirs) & awaited) != 0;
  return choice;
}

Distances distances_to_matches(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                               const Affinity& affinity) {
  Distances distances;
  distances.fill(1);
  const NicSubset nearest =
      subset_of(theirs, nearest_nics(affinity.theirs, active_nics(theirs) & affinity.theirs_usable));
  for (const std::uint8_t index : nearest.indexes) {
    if (const int match = matching_nic(theirs, index, ours); match >= 0) distances[static_cast<std::size_t>(match)] = 0;
  }
  return distances;
}

}  // namespace crossdock
