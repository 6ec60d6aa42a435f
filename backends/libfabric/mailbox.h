#pragma once

// The small messages that the two ends of a connection send beside their reads and writes.

#include <deque>
#include <optional>

#include "backends/libfabric/provider.h"
#include "engine/os/mapping.h"

namespace crossdock::libfabric {

/// docs/internals/protocol.md lists the values of each kind.
struct Message {
  enum class Kind : std::uint64_t {
    probe = 1,    ///< Only shows that the other end can be reached.
    arrival = 2,  ///< A chain with an immediate is visible.
    key_request = 3,
    key = 4,
    no_such_key = 5,
  };

  Kind kind = Kind::probe;
  std::array<std::uint64_t, 3> values{};
};

/// Sends and receives Messages, which may arrive in any order. One thread uses it at a time. The endpoint must be
/// closed before the mailbox is destroyed.
class Mailbox {
 public:
  Mailbox(Device& device, RdmEndpoint& endpoint);

  /// Each message carries its receiver's token, which is random, because anyone can send to an endpoint.
  std::uint64_t token() const { return our_token_; }
  void connect(std::uint64_t their_token) { their_token_ = their_token; }

  /// Queues the message. `sent`, if it is given, is set once the other end has the message.
  void send(const Message& message, bool* sent = nullptr);
  /// Returns the next message that has come. A message that isn't taken holds up the sender's later ones.
  std::optional<Message> receive();
  /// Notes the sends that have completed, and hands the provider all that it has room for.
  void flush();
  bool idle() const { return queued_.empty() && sends_posted_ == sends_done_; }

 private:
  static constexpr std::size_t kSlots = 32;

  struct Envelope {
    std::uint64_t token;
    Message message;
  };
  struct Outgoing {
    Message message;
    bool* sent;
  };

  /// Slots from 0 on are for sends, and those from kSlots on for receives.
  iovec slot(std::size_t index) const { return {memory_.data() + index * sizeof(Envelope), sizeof(Envelope)}; }
  void* descriptor() const { return registration_ ? registration_->descriptor : nullptr; }

  RdmEndpoint& endpoint_;
  os::Mapping memory_{2 * kSlots * sizeof(Envelope)};
  std::unique_ptr<Registration> registration_;
  std::array<Request, 2 * kSlots> requests_;
  std::array<bool*, kSlots> sent_flags_{};
  std::deque<Outgoing> queued_;
  std::uint64_t our_token_;
  std::uint64_t their_token_ = 0;
  // These count messages since the start. Both rings of slots are used in turn.
  std::size_t sends_posted_ = 0, sends_done_ = 0;
  std::size_t receives_posted_ = 0, receives_done_ = 0;
};

}  // namespace crossdock::libfabric
