#pragma once

#include <cstdint>
#include <vector>

#include "engine/rdma/nic_pairs.h"
#include "engine/transport/sub_transfer.h"

namespace crossdock {

/// No slice is longer, so no run of one crosses the ends of two pieces.
inline constexpr std::uint64_t kLeastPiece = 256 << 10;

/// How one side's NICs name one buffer, which is registered in pieces. Immutable once it is complete.
struct Keys {
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  unsigned piece_bits = 0;
  std::size_t nics = 0;
  std::vector<std::uint32_t> keys;  ///< By piece, and then by NIC.
  Distances distances{};
  std::uint64_t generation = 0;  ///< Differs if the registration has had to start again.

  std::uint64_t piece_bytes() const { return std::uint64_t{1} << piece_bits; }
  std::uint64_t pieces_known() const { return keys.size() / nics; }
  bool complete() const { return pieces_known() > (size - 1) >> piece_bits; }

  struct Found {
    std::uint32_t key;
    std::uint64_t left;  ///< Bytes that it covers from there on.
  };
  Found find(std::uint64_t address, std::size_t nic) const {
    const std::uint64_t offset = address - base;
    if (offset >= size) throw Malformed("a layout leaves its registered memory");
    return {keys[(offset >> piece_bits) * nics + nic],
            std::min(size - offset, piece_bytes() - (offset & (piece_bytes() - 1)))};
  }
};

/// What a holder has of a peer's buffer: a route's `memory`.
struct RemoteKeys : Keys, ImportedMemory {
  std::vector<NicAddress> addresses;
};

/// The keys of one of a ticket's buffers. The engine gives a rail's link only the buffers that its backend imported.
inline const RemoteKeys& keys_of(const Target& target, std::uint32_t buffer) {
  return *static_cast<const RemoteKeys*>(target.imports[buffer]);
}

}  // namespace crossdock
