#pragma once

// The contents of a ticket, and their encoding as bytes.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/wire/secrets.h"

namespace crossdock {

inline bool allows(Access granted, Access wanted) {
  return (static_cast<unsigned>(wanted) & ~static_cast<unsigned>(granted)) == 0;
}

/// Unless `granted` allows `wanted`, throws an Error that says which access the ticket lacks.
void require_access(Access granted, Access wanted);

/// A decoded ticket. It holds no addresses: the owner gives those to a holder that opens the ticket.
struct Ticket {
  /// One of the ticket's spans.
  struct Part {
    static constexpr std::uint8_t kScattered = 0xff;

    std::string name;
    std::uint64_t start = 0;  ///< The sum of the earlier parts' lengths. It isn't encoded.
    std::uint64_t nbytes = 0;
    /// The span's address modulo 8, if the span is one run. A holder checks the alignment of atomics with it.
    std::uint8_t phase = kScattered;
    std::string description;
  };

  Incarnation owner{};
  std::string owner_name;
  std::string owner_addresses;  ///< With commas between them.
  Credential credential;
  Access access = Access::read_write;
  bool named = false;  ///< Whether the parts have names. If not, there is one part.
  std::vector<Part> parts;

  std::uint64_t nbytes() const { return parts.empty() ? 0 : parts.back().start + parts.back().nbytes; }
  std::string encode() const;
  /// Throws std::invalid_argument if the bytes are damaged, or are of another wire version.
  static Ticket decode(std::string_view bytes);
};

}  // namespace crossdock
