#pragma once

#include <memory>
#include <vector>

#include "engine/rdma/keys.h"

namespace crossdock {

/// The keys of one source or target for one NIC, in the form that is quickest to look up.
struct KeyTable {
  KeyTable() = default;
  /// Throws Malformed unless the keys cover the bytes.
  KeyTable(const Keys& all, std::size_t nic, std::uint64_t first, std::uint64_t nbytes)
      : address(first), skew((first - all.base) % all.piece_bytes()), piece_bits(all.piece_bits) {
    for (std::uint64_t offset = 0; offset < nbytes;) {
      const Keys::Found found = all.find(first + offset, nic);
      keys.push_back(found.key);
      offset += found.left;
    }
  }

  MemoryKey key_at(std::uint64_t offset) const { return keys[(skew + offset) >> piece_bits]; }
  /// How many bytes from `offset` on have the same key.
  std::uint64_t left_at(std::uint64_t offset) const {
    const std::uint64_t piece_bytes = std::uint64_t{1} << piece_bits;
    return piece_bytes - ((skew + offset) & (piece_bytes - 1));
  }

  std::uint64_t address = 0;  ///< Of the byte at offset 0.
  std::uint64_t skew = 0;     ///< How far that byte is into its registered piece.
  unsigned piece_bits = 0;
  std::vector<MemoryKey> keys;
  std::shared_ptr<const void> registration;  ///< Keeps local keys valid.
};

}  // namespace crossdock
