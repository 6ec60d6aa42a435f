#pragma once

// The shared memory through which the ranks of a torch.distributed group on one host pass small messages. A
// notification wakes two threads on its way. A message in a ring wakes none while the receiver is polling.
// docs/internals/distributed.md gives the layout.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock::python {

/// A rank's own mailbox, and its ring in the mailbox of each neighbour. A neighbour is named by its ring in this
/// rank's mailbox. One thread at a time may use the object, and needs no GIL.
class Mailbox {
 public:
  static constexpr std::size_t kEntryBytes = 2048;
  static constexpr std::size_t kMaxPayloadBytes = kEntryBytes - sizeof(std::uint16_t);
  static constexpr std::uint64_t kSlotBytes = 1 << 20;
  /// The first so many of a pair's slots are in host memory, and as many more are on a GPU.
  static constexpr unsigned kSlotsOfAKind = 4;

  /// Every rank of a group has as many neighbours, and so a mailbox of this size.
  static std::uint64_t nbytes_for(std::size_t rings);

  /// `memory` is zeroed, and peers can map it. `wakeup` is the notification that wakes a neighbour.
  Mailbox(Endpoint& endpoint, Memory memory, std::size_t rings, std::string wakeup);

  Endpoint& endpoint() const { return endpoint_; }
  std::size_t rings() const { return neighbours_.size(); }
  /// `own_ring` is this rank's ring in the neighbour's mailbox.
  void connect(std::size_t ring, const RemoteSpan& mailbox, std::size_t own_ring);

  bool has_mail() const;
  /// While this is set, a sender follows each message with a wake-up. Call `has_mail` after setting it.
  void set_asleep(bool asleep);
  /// Returns a ring's oldest payload, which stays valid until `pop`. Throws if the ring is damaged.
  std::optional<std::string_view> peek(std::size_t ring) const;
  void pop(std::size_t ring);

  /// Whether the last access to the neighbour's mailbox has succeeded, and went through a mapping.
  bool is_mapped(std::size_t ring);
  bool can_put(std::size_t ring);
  /// Requires `can_put`.
  void put(std::size_t ring, std::string_view payload);
  /// The write of the last payload, unless it is known to have arrived.
  const std::optional<Transfer>& unconfirmed(std::size_t ring) const { return neighbours_.at(ring).unconfirmed; }

  /// The word that ends a read of one of the neighbour's tensors. Signalling it fails once the neighbour has left.
  const RemoteSpan& read_signal(std::size_t ring) const { return neighbours_.at(ring).read_signal_word; }
  /// Keeps a transfer's handle until it has ended, so that closing the endpoint cancels the transfer.
  void keep(Transfer transfer);

  /// Takes the slots of one kind that a neighbour has offered.
  void add_slots(std::size_t ring, bool on_gpu, const RemoteSpan& slots);
  /// Returns the number of a slot of the neighbour's to which this rank may write.
  std::optional<unsigned> free_slot(std::size_t ring, bool on_gpu);
  RemoteSpan slot_span(std::size_t ring, unsigned slot, std::uint64_t nbytes) const;
  /// Marks a free slot as in use, until the neighbour releases it.
  void claim_slot(std::size_t ring, unsigned slot);

  /// Keeps the slots of one kind that this rank offers to a neighbour. Empty memory drops them.
  void set_own_slots(std::size_t ring, bool on_gpu, Memory slots);
  /// Returns null if this rank has not offered the slot.
  const char* own_slot(std::size_t ring, unsigned slot) const;
  /// Lets the neighbour write to one of this rank's own slots again.
  void release_slot(std::size_t ring, unsigned slot);

 private:
  struct Neighbour {
    std::uint64_t read = 0;  ///< How many messages this rank has taken from its own ring.

    RemoteSpan entries, asleep_word, read_signal_word, sent_word, taken_word, released_word;
    std::uint64_t sent = 0;
    std::uint64_t taken = 0;  ///< As last seen.
    bool is_connected = false;
    std::optional<Transfer> unconfirmed;

    std::array<Memory, 2> own_slots;
    std::array<std::optional<RemoteSpan>, 2> slots;
    /// A slot's bit flips in the first at each claim, and in the second at each release. Equal bits mean a free slot.
    std::uint64_t claimed = 0, released = 0;
  };

  /// Returns nothing if the word can't be read at once.
  std::optional<std::uint64_t> load(const RemoteSpan& word);
  bool may_be_asleep(std::size_t ring);
  std::uint64_t* own_word(std::size_t index) const { return static_cast<std::uint64_t*>(memory_.data) + index; }

  Endpoint& endpoint_;
  const Memory memory_;
  const std::string wakeup_;
  std::vector<Neighbour> neighbours_;
  /// One entry for each neighbour, from which its next payload is written, and to which its first word is read.
  const Region sources_;
  char* const source_bytes_;
  /// Closing the endpoint cancels a transfer whose handle is kept, but waits for any other, and throws its error.
  std::vector<Transfer> kept_;
};

}  // namespace crossdock::python
