#pragma once

// Which NIC here is worth joining to which of a peer's.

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

/// From some memory to each NIC of its endpoint. Less is nearer.
using Distances = std::array<std::uint8_t, kMaxNics>;

struct NicAddress {
  std::string name;
  std::uint8_t family = 0;    ///< Only NICs of one family can talk.
  std::uint64_t network = 0;  ///< Equal for those that are likely to share a switch.

  void write(Writer& out) const { out.text(name).put(family).put(network); }
  static NicAddress read(Reader& in);
};

/// Where the two memories of a transfer lie.
struct Affinity {
  Distances ours{};
  Distances theirs{};

  unsigned cost(NicPair pair) const { return unsigned{ours[pair.ours]} + theirs[pair.theirs]; }
  auto operator<=>(const Affinity&) const = default;
};

/// The counterpart of `ours[index]`: on its own network if there is one, and at the same position. -1 if none can talk
/// to it.
int mate_of(std::span<const NicAddress> ours, std::size_t index, std::span<const NicAddress> theirs);

/// The NICs nearest to one memory with those nearest to the other; and every NIC with its mate, since many networks
/// join only those, and since they stand in for rails that fail.
std::set<NicPair> pairs_for(std::span<const NicAddress> ours, std::span<const NicAddress> theirs,
                            const Affinity& affinity);

}  // namespace crossdock
