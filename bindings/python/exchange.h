#pragma once

// The messages of a small torch.distributed call, prepared once and sent many times. Running them from Python would
// take several times as long as the GPU's work.

#include <span>
#include <string>
#include <vector>

#include "bindings/python/mailbox.h"

namespace crossdock::python {

/// Waits for the work that is queued on a stream. Returns false if the time runs out, or the stream is being captured.
bool await_stream(void* stream, int device, Duration patience);
/// Polls until the mailbox has mail. Returns false if the time runs out.
bool await_mail(const Mailbox& mailbox, Duration patience);

/// One round in which every tensor goes to a slot. One thread at a time may use it and its mailbox, and needs no GIL.
class Exchange {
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
    received,  ///< Every message has been delivered or taken. `release` must follow.
  };

  /// `sent` and `received` count, for each rank, the messages that have been sent to it and taken from it.
  Exchange(Mailbox& mailbox, Place place, std::vector<Part> sends, std::vector<Part> receives,
           std::span<std::uint64_t> sent, std::span<std::uint64_t> received);

  /// Waits up to `patience` for the stream, and as long for the neighbours. Nothing reads the source afterwards.
  Outcome run(void* source, void* stream, Duration patience, bool may_receive);
  /// The slot of each receive.
  const std::vector<unsigned>& slots() const { return slots_; }
  /// Releases the slots, which nothing may still read.
  void release();

 private:
  bool is_possible();
  bool write_slots(void* source);
  bool take_messages(Duration patience);

  Mailbox& mailbox_;
  const Place place_;
  std::vector<Part> sends_, receives_;
  const std::span<std::uint64_t> sent_, received_;
  std::uint64_t source_bytes_ = 0;
  std::vector<unsigned> target_slots_, slots_;
};

}  // namespace crossdock::python
