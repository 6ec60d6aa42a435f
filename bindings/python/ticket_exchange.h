#pragma once

// A round of a large torch.distributed call between the ranks of one host. Running its messages from Python would take
// several times as long as a GPU needs to copy its tensors.

#include <string>
#include <vector>

#include "bindings/python/mailbox.h"
#include "bindings/python/planned_messages.h"
#include "engine/os/clock.h"

namespace crossdock::python {

/// One round in which every tensor is read through a ticket. Call the methods in their order, for as long as each
/// succeeds, and leave the rest to the scheduler. They need no GIL, but no other thread may use the mailbox.
class TicketExchange {
 public:
  /// A `ReadyToSend` to or from one neighbour.
  struct Part {
    std::size_t ring = 0;
    std::size_t rank = 0;
    Span tensor;  ///< No GPU work may still use it.
    /// The encoded message, which ends with an empty ticket and a blank number. For a receive whose message has been
    /// taken already, this is empty, and `ticket` is set.
    std::string message;
    std::string ack;  ///< The encoded `Ack` that answers the message.
    std::string ticket;
  };

  TicketExchange(Mailbox& mailbox, MessageCounts counts, std::vector<Part> sends, std::vector<Part> receives);

  /// Exports the tensors and sends their tickets. Returns false, having sent nothing, if a mailbox can't take them.
  bool send();
  /// Waits for the neighbours' tickets, reads the tensors and acknowledges. If the result is false, no message has been
  /// taken, and no read is under way.
  bool receive(Duration patience);
  /// Takes the `Ack` of each send in turn, and returns how many it has taken. After the last, revokes the tickets.
  std::size_t take_acks(Duration patience);

  /// The tickets that `send` has exported, and that are not known to be fenced.
  const std::vector<std::string>& tickets() const { return tickets_; }

 private:
  bool await_ticket(Part& receive, Instant deadline);
  bool read_tensors();
  void revoke();

  Mailbox& mailbox_;
  const MessageCounts counts_;
  std::vector<Part> sends_, receives_;
  std::vector<std::string> tickets_;
};

}  // namespace crossdock::python
