#pragma once

// The control protocol. docs/protocol.md describes it.

#include <cstdint>
#include <string>
#include <vector>

#include "crossdock/version.h"
#include "engine/transport/backend.h"
#include "engine/wire/codec.h"
#include "engine/wire/ticket.h"

namespace crossdock {

inline constexpr std::string_view kProtocolMagic = "XDCK";

enum class FrameKind : std::uint16_t {
  hello = 1,
  connection_hello = 2,
  welcome = 3,
  refusal = 4,
  call = 5,
  answer = 6,
  forget = 7,
  goodbye = 8,
  card = 9,
  ping = 10,
  pong = 11,
  /// A frame that is still incomplete has grown.
  progress = 12,
};

struct FrameHeader {
  std::uint32_t length = 0;
  FrameKind kind{};
  std::uint16_t descriptors = 0;
};

enum class CallKind : std::uint8_t {
  open = 1,
  describe = 2,
  drain = 3,
  rail = 4,
  // The rest are ordered: each is applied at most once, and never after a later one.
  atomic = 5,
  note = 6,
  fence = 7,
};

inline bool is_ordered(CallKind kind) { return kind >= CallKind::atomic; }

/// How far a caller may run ahead of its oldest unanswered ordered call.
inline constexpr std::size_t kOrderedWindow = 1024;
/// How many other calls may be unanswered.
inline constexpr std::size_t kUnorderedWindow = 256;

/// How an endpoint introduces itself.
struct EndpointInfo {
  std::string name;
  std::string address;
  std::string boot_id;
  std::vector<std::string> transports;
  Key key;  ///< What the other side must show when it dials.

  void write(Writer& out) const;
  static EndpointInfo read(Reader& in);
};

struct Hello {
  static constexpr std::size_t kMaxTickets = 96;

  Incarnation from{};
  Incarnation to{};
  Key pairing;  ///< Either this or one of the tickets must be valid.
  std::vector<Credential> tickets;
  EndpointInfo card;

  std::string encode() const;
  static Hello read(Reader& in);
};

/// Opens a connection that carries data. It gets no answer.
struct ConnectionHello {
  Incarnation from{};
  Key pairing;
  std::uint64_t epoch = 0;
  bool express = false;
  std::string transport;

  std::string encode() const;
  static ConnectionHello read(Reader& in);
};

/// The answer to `open`.
struct Grant {
  Access access = Access::read_write;
  bool drained = false;  ///< The owner will ask the holder to drain when it revokes the ticket.
  std::vector<RemoteBuffer> buffers;
  /// Tags index `buffers`. In a buffer that isn't lent, the offsets are salted addresses.
  Layout layout;

  std::string encode() const;
  static Grant read(Reader& in);
};

std::string preamble();
std::string frame(FrameKind kind, std::string_view body, std::size_t descriptors = 0);
void write_error(Writer& out, const Error& error);
Error read_error(Reader& in, Fault fault);
os::Address local_address_of(Incarnation incarnation);
/// Gives any exception a fault.
Error as_error(const std::exception& error);

}  // namespace crossdock
