#pragma once

// How an owner's NIC keys travel to a holder. docs/internals/protocol.md describes the bytes.

#include <memory>
#include <optional>
#include <string>

#include "engine/rdma/keys.h"

namespace crossdock {

/// What a holder asks for. It travels as the `position` of the call `export_memory`.
struct KeyRequest {
  NicMask also = 0;         ///< The NICs whose keys it wants besides those of the nearest.
  std::uint32_t round = 0;  ///< How many times the owner has replied that it is still registering.

  static KeyRequest decode(std::uint64_t position) {
    return {static_cast<NicMask>(position), static_cast<std::uint32_t>(position >> 32)};
  }
  std::uint64_t encode() const { return std::uint64_t{round} << 32 | also; }
  /// Throws Malformed if the owner has taken more rounds than any buffer needs.
  KeyRequest repeated() const;
};

/// An owner's reply. With neither member, the owner has registered one more piece, and must be asked again.
struct KeyHandle {
  std::shared_ptr<RemoteKeys> keys;
  std::optional<std::string> why_staged;  ///< Why no NIC reaches the memory.

  static std::string encode_pending();
  static std::string encode_staged(std::string_view why);
  static std::string encode(const Keys& keys, std::uint64_t origin, const std::vector<NicAddress>& addresses);
  /// Throws Malformed.
  static KeyHandle read(Reader& in);
};

}  // namespace crossdock
