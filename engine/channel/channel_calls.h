#pragma once

// The two calls that set a channel's target up at its owner, and end it. docs/internals/protocol.md describes them.
// Each `read` takes all that is left of its reader, and throws Malformed.

#include <optional>
#include <string>

#include "engine/wire/calls.h"

namespace crossdock {

/// The holder's end of a target sends the writes, and the owner's end receives them.
enum class TargetSide : std::uint8_t { holder = 0, owner = 1 };

/// Asks the owner to make its end of a target. The result is an AttachReply. A call that is repeated gets the same.
struct AttachCall {
  struct Counters {
    TicketProof ticket;
    std::uint64_t offset = 0;
    std::uint32_t count = 0;
  };
  /// The holder's queue pair, and the owner's NIC to connect it to.
  struct Connection {
    std::string transport;
    std::uint8_t nic = 0;
    std::string address;
  };

  std::uint64_t id = 0;  ///< The holder chooses it. It is never 0.
  TicketProof ticket;
  std::optional<Counters> counters;
  std::optional<Connection> connection;

  std::string encode() const;
  static AttachCall read(Reader& in);
};

struct AttachReply {
  std::string address;       ///< Of the owner's queue pair, if one was asked for.
  bool needs_flush = false;  ///< An immediate could become visible there before the bytes that precede it.

  std::string encode() const;
  static AttachReply read(Reader& in);
};

/// Says that the caller's end of a target has ended, and why. The reply comes once the other end can touch no memory.
/// It is empty if there is no such end, and otherwise has that end's own reason.
struct DetachCall {
  std::uint64_t id = 0;
  TargetSide caller = TargetSide::holder;
  Error why;

  std::string encode() const;
  static DetachCall read(Reader& in);
};

Error read_reason(Reader& in);

}  // namespace crossdock
