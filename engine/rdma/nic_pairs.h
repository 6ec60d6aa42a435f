#pragma once

// Chooses which of this endpoint's NICs to connect to which of a peer's.

#include <array>
#include <compare>
#include <cstdint>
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

/// The distance from some memory to each NIC of its endpoint. A smaller number is nearer.
using Distances = std::array<std::uint8_t, kMaxNics>;

/// What an endpoint tells its peers about one of its NICs.
struct NicAddress {
  std::string name;
  std::uint8_t family = 0;    ///< Only NICs of the same family can talk, such as two on InfiniBand.
  std::uint64_t network = 0;  ///< Equal for NICs that are likely to share a switch.

  void write(Writer& out) const { out.text(name).put(family).put(network); }
  static NicAddress read(Reader& in);
};

void write_nic_addresses(Writer& out, const std::vector<NicAddress>& addresses);
/// Throws Malformed unless the list has from 1 to kMaxNics entries.
std::vector<NicAddress> read_nic_addresses(Reader& in);

/// How far each side's memory of a transfer is from that side's NICs.
struct Affinity {
  Distances ours{};
  Distances theirs{};

  unsigned cost(NicPair pair) const { return unsigned{ours[pair.ours]} + theirs[pair.theirs]; }
  auto operator<=>(const Affinity&) const = default;
};

/// Returns the index of the NIC in `theirs` that matches `ours[index]`, or -1 if none is of its family. NICs on the
/// same network are preferred. Among the candidates, the nth of ours matches the nth of theirs.
int matching_nic(std::span<const NicAddress> ours, std::size_t index, std::span<const NicAddress> theirs);

/// Returns the pairs that get a rail. The NICs nearest to the local memory are paired with those nearest to the remote
/// memory. Every NIC is also paired with its match, because many networks connect only those pairs, and because they
/// take over from rails that fail.
std::set<NicPair> pairs_for(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                            const Affinity& affinity);

}  // namespace crossdock
