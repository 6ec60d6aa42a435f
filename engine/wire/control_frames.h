#pragma once

// The frames of a control connection. docs/internals/protocol.md describes them.

#include <string>
#include <string_view>

#include "crossdock/version.h"
#include "engine/wire/codec.h"

namespace crossdock {

inline constexpr std::string_view kProtocolMagic = "XDCK";

enum class FrameKind : std::uint16_t {
  hello = 1,
  connection_hello = 2,
  welcome = 3,
  refusal = 4,
  call = 5,
  reply = 6,
  forget = 7,
  goodbye = 8,
  setup = 9,  ///< What two ends exchange to set up a connection on a fabric. Only their backend reads it.
  ping = 10,
  pong = 11,
  progress = 12,  ///< A frame that the sender is still receiving has grown.
  proceed = 13,
  introduction = 14,
};

struct FrameHeader {
  std::uint32_t length = 0;
  FrameKind kind{};
  std::uint16_t descriptors = 0;
};

/// The bytes that each side sends first: the magic and the wire version.
std::string preamble();

std::string frame_header(FrameKind kind, std::size_t body_bytes, std::size_t descriptors = 0);
std::string frame(FrameKind kind, std::string_view body, std::size_t descriptors = 0);

void write_error(Writer& out, const Error& error);
/// Reads the rest of an error whose fault has been read.
Error read_error(Reader& in, Fault fault);

/// Gives any exception a fault, so that it can be sent to a peer or end a transfer.
Error as_error(const std::exception& error);

}  // namespace crossdock
