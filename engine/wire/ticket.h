#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/memory/ticket_id.h"

namespace crossdock {

/// Names one life of one endpoint.
enum class Incarnation : std::uint64_t {};

/// A random secret. All zeros is no key.
struct Key {
  std::array<std::uint64_t, 2> words{};

  explicit operator bool() const { return (words[0] | words[1]) != 0; }
  /// Takes the same time wherever they differ.
  bool operator==(const Key& other) const { return ((words[0] ^ other.words[0]) | (words[1] ^ other.words[1])) == 0; }
};

/// What a holder shows to use a ticket.
struct Credential {
  TicketId id{};
  Key key;
};

inline bool allows(Access granted, Access wanted) {
  return (static_cast<unsigned>(wanted) & ~static_cast<unsigned>(granted)) == 0;
}

/// Throws an Error that says what the ticket lacks.
void require_access(Access granted, Access wanted);

/// What the bytes of a ticket say. Where the memory lies is not among it: the owner tells that to a holder.
struct Ticket {
  struct Part {
    static constexpr std::uint8_t kScattered = 0xff;

    std::string name;
    std::uint64_t start = 0;  ///< Follows from the parts before.
    std::uint64_t nbytes = 0;
    std::uint8_t phase = kScattered;  ///< Its address modulo 8, if it is one run.
    std::string description;
  };

  Incarnation owner{};
  std::string owner_name;
  std::string owner_address;
  Credential credential;
  Access access = Access::read_write;
  bool named = false;
  std::vector<Part> parts;

  std::uint64_t nbytes() const { return parts.empty() ? 0 : parts.back().start + parts.back().nbytes; }
  std::string encode() const;
  /// Throws std::invalid_argument.
  static Ticket decode(std::string_view bytes);
};

}  // namespace crossdock
