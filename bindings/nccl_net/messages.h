#pragma once

// What the two ends of a connection tell each other: the handle that NCCL carries, and notifications.
// docs/internals/nccl-plugin.md describes both.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "bindings/nccl_net/abi.h"
#include "crossdock/error.h"

namespace crossdock::nccl_net {

/// Names one end of a connection within its process.
enum class MailboxId : std::uint32_t {};

struct Handle {
  static constexpr std::size_t kMaxTicketBytes = kHandleBytes - sizeof(MailboxId) - 1;

  MailboxId mailbox{};
  std::string ticket;

  /// Both work on kHandleBytes bytes.
  void write(void* bytes) const;
  static Handle read(const void* bytes);
};

enum class MessageKind : std::uint8_t {
  hello = 1,     ///< To a listener. `number` is the sender's mailbox, and the body is that mailbox's ticket.
  data = 2,      ///< To a receiver. The body is the whole of send `number`.
  offer = 3,     ///< To a receiver, which is to read send `number`. A registration's first offer has its ticket.
  taken = 4,     ///< To a sender. Offer `number` has been read.
  released = 5,  ///< To a sender. `number` is the total `eager_cost` of the data that has met its receives.
};

struct Header {
  MailboxId to{};
  MessageKind kind{};
  std::uint8_t has_flags = 0;  ///< Whether the offered bytes may be of a low-latency protocol.
  std::uint16_t registration = 0;
  std::uint64_t number = 0;
  std::uint64_t offset = 0;
  std::uint64_t nbytes = 0;

  std::string encode(std::string_view body = {}) const;
};

struct Message {
  /// Returns nothing if the payload is too short for a header.
  static std::optional<Message> decode(std::string payload);

  std::string_view body() const { return std::string_view(payload).substr(sizeof header); }

  Header header;
  std::string payload;
};

/// What a `data` message counts against its sender's allowance. The constant bounds the number of empty messages.
constexpr std::uint64_t eager_cost(std::uint64_t nbytes) { return nbytes + 1024; }

inline Error unexpected_message() { return {Fault::failed, "the other rank sent a message that breaks the protocol"}; }

}  // namespace crossdock::nccl_net
