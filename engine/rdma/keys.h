#pragma once

// The NIC keys of a registered buffer, as its own endpoint and its holders keep them.

#include <atomic>
#include <cstdint>
#include <vector>

#include "engine/rdma/nic.h"
#include "engine/rdma/nic_pairs.h"
#include "engine/transport/sub_transfer.h"

namespace crossdock {

class NicSet;

/// The smallest size of a registered piece. No slice is longer than this, so a run of a slice crosses the end of at
/// most one piece.
inline constexpr std::uint64_t kMinPieceBytes = 256 << 10;

/// The keys of one buffer, for some NICs of one endpoint. A large buffer is registered in pieces of equal size, each
/// with keys of its own.
///
/// At first only the nearest NICs have keys. Others gain theirs when they are needed, and no key ever changes or goes.
/// So any thread may read this while one thread adds to it.
class Keys {
 public:
  Keys(std::uint64_t its_base, std::uint64_t its_size, unsigned its_piece_bits, std::size_t its_nics,
       const Distances& its_distances)
      : base(its_base),
        size(its_size),
        piece_bits(its_piece_bits),
        nics(its_nics),
        distances(its_distances),
        by_nic_(nics) {}

  const std::uint64_t base;
  const std::uint64_t size;
  const unsigned piece_bits;
  const std::size_t nics;
  const Distances distances;

  std::uint64_t piece_bytes() const { return std::uint64_t{1} << piece_bits; }
  std::uint64_t pieces() const { return ((size - 1) >> piece_bits) + 1; }

  /// The NICs that have keys.
  NicMask present() const { return present_.load(std::memory_order_acquire); }
  bool has(std::size_t nic) const { return (present() & nic_bit(nic)) != 0; }
  /// The NICs that will never have keys.
  NicMask refused() const { return refused_; }
  /// Those of the NICs that have no keys yet, and may get them.
  NicMask missing(NicMask wanted) const { return wanted & ~present() & ~refused(); }
  /// See `MemoryRegion::needs_flush`. Only local keys know this.
  bool needs_flush(std::size_t nic) const { return (needs_flush_ & nic_bit(nic)) != 0; }
  /// The keys of a NIC that has them, by piece.
  const std::vector<MemoryKey>& of(std::size_t nic) const { return by_nic_[nic]; }

  /// Gives a NIC that has no keys one for each piece.
  void add(std::size_t nic, std::vector<MemoryKey> keys, bool with_flush = false) const {
    by_nic_.at(nic) = std::move(keys);
    if (with_flush) needs_flush_ |= nic_bit(nic);
    present_ |= nic_bit(nic);
  }
  void refuse(NicMask refusing) const { refused_ |= refusing & ~present(); }

  struct Found {
    MemoryKey key;
    std::uint64_t left;  ///< How many bytes the key covers, from the address on.
  };
  Found find(std::uint64_t address, std::size_t nic) const {
    const std::uint64_t offset = address - base;
    if (offset >= size || !has(nic)) throw Malformed("a layout leaves its registered memory");
    return {by_nic_[nic][offset >> piece_bits],
            std::min(size - offset, piece_bytes() - (offset & (piece_bytes() - 1)))};
  }

 private:
  mutable std::vector<std::vector<MemoryKey>> by_nic_;
  mutable std::atomic<NicMask> present_ = 0;
  mutable std::atomic<NicMask> refused_ = 0;
  mutable std::atomic<NicMask> needs_flush_ = 0;
};

/// The remote keys of a peer's buffer, which a holder keeps as its route's `memory`. The holder adds to them under the
/// peer's lock.
struct RemoteKeys final : Keys, ImportedMemory {
  using Keys::Keys;

  const NicSet* importer = nullptr;  ///< This side's NICs, which use the keys.
  std::uint64_t origin = 0;
  std::vector<NicAddress> addresses;  ///< The peer's NICs, as they were when it first gave keys.
};

/// Returns the keys of one of a ticket's buffers. The cast is safe, because the engine gives a link only the buffers
/// that its own backend imported.
inline const RemoteKeys& keys_of(const Target& target, std::uint32_t buffer) {
  return *static_cast<const RemoteKeys*>(target.imports[buffer]);
}

}  // namespace crossdock
