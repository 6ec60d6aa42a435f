#pragma once

// Chooses which of this endpoint's NICs to connect to which of a peer's.

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/wire/calls.h"

namespace crossdock {

inline constexpr std::size_t kMaxNics = 32;

/// Some of an endpoint's NICs, with one bit for each.
using NicMask = std::uint32_t;
inline constexpr NicMask kAllNics = ~NicMask{0};
constexpr NicMask nic_bit(std::size_t nic) { return NicMask{1} << nic; }
constexpr NicMask first_nics(std::size_t count) { return static_cast<NicMask>((std::uint64_t{1} << count) - 1); }

/// The distance from some memory to each NIC of its endpoint. A smaller number is nearer.
using Distances = std::array<std::uint8_t, kMaxNics>;
/// Memory and a NIC that are nearer than this share a PCIe switch.
inline constexpr std::uint8_t kRootComplexDistance = 4;
/// Memory and a NIC that are this far apart are on different NUMA nodes.
inline constexpr std::uint8_t kFarDistance = 12;

/// Returns those of the candidates than which none is nearer.
NicMask nearest_nics(const Distances& distances, NicMask candidates);

/// What an endpoint tells its peers about one of its NICs.
struct NicAddress {
  std::string name;
  std::uint8_t family = 0;    ///< Only NICs of the same family can talk, such as two on InfiniBand.
  std::uint64_t network = 0;  ///< Equal for NICs that are likely to share a switch.
  bool active = true;         ///< False for a port that has never been up. It matches no NIC.

  void write(Writer& out) const { out.text(name).put(family).put(network).flag(active); }
  static NicAddress read(Reader& in);
};

void write_nic_addresses(Writer& out, const std::vector<NicAddress>& addresses);
/// Throws Malformed unless the list has from 1 to kMaxNics entries.
std::vector<NicAddress> read_nic_addresses(Reader& in);
NicMask active_nics(std::span<const NicAddress> addresses);

/// How far each side's memory of a transfer is from that side's NICs.
struct Affinity {
  Distances ours{};
  Distances theirs{};
  NicMask ours_usable = kAllNics;
  NicMask theirs_usable = kAllNics;

  bool allows(NicPair pair) const {
    return (ours_usable & nic_bit(pair.ours)) != 0 && (theirs_usable & nic_bit(pair.theirs)) != 0;
  }
  unsigned cost(NicPair pair) const { return unsigned{ours[pair.ours]} + theirs[pair.theirs]; }
  auto operator<=>(const Affinity&) const = default;
};

/// Returns the index of the NIC in `theirs` that matches `ours[index]`, or -1 if none is of its family. NICs on the
/// same network are preferred. Among the candidates, the nth of ours matches the nth of theirs.
int matching_nic(std::span<const NicAddress> ours, std::size_t index, std::span<const NicAddress> theirs);

/// Returns the pairs that may get a rail. The NICs nearest to the local memory are paired with those nearest to the
/// remote memory. Every NIC is also paired with its match, because many networks connect only those pairs, and because
/// they take over from rails that fail.
std::set<NicPair> pairs_for(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                            const Affinity& affinity);

/// The pairs that are to carry some memory's transfers.
struct PairChoice {
  std::vector<NicPair> working;  ///< The nearest of the pairs that haven't failed.
  NicMask ours = 0;              ///< The NICs of those pairs.
  NicMask theirs = 0;
  bool any_failed = false;
  bool awaits_their_port = false;  ///< A port of the peer that isn't active would be as near.
};

PairChoice choose_pairs(std::span<const NicAddress> ours, std::span<const NicAddress> theirs, const Affinity& affinity,
                        const std::function<bool(NicPair)>& has_failed);

/// Returns distances for our NICs by which only the matches of the peer's nearest NICs are nearest.
Distances distances_to_matches(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                               const Affinity& affinity);

}  // namespace crossdock
