#pragma once

// The messages of a small torch.distributed call, prepared once and sent many times. Running them from Python would
// take several times as long as the GPU's work.

#include <span>
#include <string>
#include <vector>

#include "bindings/python/exchange_output.h"
#include "bindings/python/mailbox.h"
#include "bindings/python/planned_messages.h"

namespace crossdock::python {

/// One round in which every tensor goes to a slot. One thread at a time may use it and its mailbox, and needs no GIL.
class SlotExchange {
 public:
  /// A message to or from one neighbour.
  struct Part {
    std::size_t ring = 0;
    std::size_t rank = 0;
    std::uint64_t offset = 0;  ///< Where a send's bytes start in the source.
    std::uint64_t nbytes = 0;
    /// An encoded `InSlot` whose last two fields have all bits set: its slot as 8 bits, and its number as 64.
    std::string message;
  };

  enum class Outcome : std::uint8_t {
    declined,  ///< Nothing has been sent.
    sent,      ///< Every message has been sent, though perhaps not delivered, and none has been taken.
    received,  ///< Every message has been delivered or taken. The caller makes the output, and calls `release`.
    finished,  ///< The output has been made too, and the slots have been released.
  };

  /// With no `output`, the caller reads the slots.
  SlotExchange(Mailbox& mailbox, MessageCounts counts, Place place, std::vector<Part> sends, std::vector<Part> receives,
               std::optional<ExchangeOutput> output);

  /// Waits up to `patience` for the stream, and as long for the neighbours. Nothing reads the source afterwards.
  Outcome run(void* source, std::span<char* const> outputs, void* stream, Duration patience, bool may_receive);
  /// The slot of each receive.
  const std::vector<unsigned>& slots() const { return slots_; }
  /// Releases the slots, which nothing may still read.
  void release();

 private:
  bool is_possible();
  bool write_slots(void* source);
  bool take_messages(Duration patience);
  collectives::Blocks received_blocks() const;

  Mailbox& mailbox_;
  const MessageCounts counts_;
  const Place place_;
  std::vector<Part> sends_, receives_;
  const std::optional<ExchangeOutput> output_;
  std::uint64_t source_bytes_ = 0;
  std::uint64_t block_bytes_ = 0;  ///< The size of each receive that is not empty.
  std::vector<unsigned> target_slots_, slots_;
};

}  // namespace crossdock::python
