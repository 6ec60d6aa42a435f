#pragma once

// The NIC keys of a registered buffer, as its own endpoint and its holders keep them.

#include <cstdint>
#include <vector>

#include "engine/rdma/nic.h"
#include "engine/rdma/nic_pairs.h"
#include "engine/transport/sub_transfer.h"

namespace crossdock {

/// The smallest size of a registered piece. No slice is longer than this, so a run of a slice crosses the end of at
/// most one piece.
inline constexpr std::uint64_t kMinPieceBytes = 256 << 10;

/// The keys of one buffer, for each NIC of one endpoint. A large buffer is registered in pieces of equal size, each
/// with keys of its own. Nothing changes once all pieces are known.
struct Keys {
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  unsigned piece_bits = 0;
  std::size_t nics = 0;
  std::vector<MemoryKey> keys;  ///< Indexed by piece, and then by NIC.
  Distances distances{};
  std::uint64_t generation = 0;  ///< A random number, which changes if the registration has to start again.

  std::uint64_t piece_bytes() const { return std::uint64_t{1} << piece_bits; }
  std::uint64_t pieces_known() const { return keys.size() / nics; }
  bool complete() const { return pieces_known() > (size - 1) >> piece_bits; }

  struct Found {
    MemoryKey key;
    std::uint64_t left;  ///< How many bytes the key covers, from the address on.
  };
  Found find(std::uint64_t address, std::size_t nic) const {
    const std::uint64_t offset = address - base;
    if (offset >= size) throw Malformed("a layout leaves its registered memory");
    return {keys[(offset >> piece_bits) * nics + nic],
            std::min(size - offset, piece_bytes() - (offset & (piece_bytes() - 1)))};
  }
};

/// The remote keys of a peer's buffer, which a holder keeps as its route's `memory`.
struct RemoteKeys : Keys, ImportedMemory {
  std::vector<NicAddress> addresses;  ///< The peer's NICs.
};

/// Returns the keys of one of a ticket's buffers. The cast is safe, because the engine gives a link only the buffers
/// that its own backend imported.
inline const RemoteKeys& keys_of(const Target& target, std::uint32_t buffer) {
  return *static_cast<const RemoteKeys*>(target.imports[buffer]);
}

}  // namespace crossdock
