#pragma once

// The arguments and results of the calls that a control connection carries. docs/internals/protocol.md describes them.
// Each `read` takes all that is left of its reader, and throws Malformed.

#include <string>
#include <vector>

#include "engine/device/atomic.h"
#include "engine/memory/buffer.h"
#include "engine/wire/codec.h"
#include "engine/wire/ticket.h"

namespace crossdock {

enum class CallKind : std::uint8_t {
  open = 1,
  export_memory = 2,
  drain = 3,
  rail = 4,
  attach = 8,  ///< engine/channel/channel_calls.h has the arguments of these two.
  detach = 9,
  // The rest are ordered: each is applied at most once, and never after a later one.
  atomic = 5,
  notify = 6,  ///< The argument is the payload.
  fence = 7,   ///< The argument is the last epoch whose connections the owner is to close.
};

inline bool is_ordered(CallKind kind) { return kind >= CallKind::atomic && kind <= CallKind::fence; }

/// How far a caller may run ahead of its oldest ordered call that has no reply.
inline constexpr std::size_t kOrderedWindow = 1024;
/// How many other calls may be waiting for a reply.
inline constexpr std::size_t kUnorderedWindow = 256;

/// Asks the owner to confirm a ticket. The result is a Grant.
struct OpenCall {
  TicketProof ticket;
  std::uint32_t inflight_slot = 0;  ///< Where the holder's control page counts its copies through the ticket.

  std::string encode() const;
  static OpenCall read(Reader& in);
};

/// What an owner tells a holder of one buffer of a ticket.
struct RemoteBuffer {
  BufferId id{};
  MemoryKind kind = MemoryKind::host;
  std::uint16_t device = 0;  ///< As the owner numbers its GPUs.
  std::uint64_t size = 0;
  GpuSharing sharing = GpuSharing::none;
  bool mappable = false;
  /// Whether the holder may touch the buffer directly, with no thread of the owner's taking part.
  bool lent = false;
  /// False if the holder gets only a read-only mapping or key.
  bool writable = true;
  /// Adding this to an offset in the grant's layout gives one of the owner's salted addresses.
  std::uint64_t salted_origin = 0;

  /// Whether the id is the buffer's own, and not just that of its kind of memory.
  bool named() const { return id >= BufferId::first_named; }
};

/// The owner's confirmation of a ticket, which says where its bytes lie.
struct Grant {
  Access access = Access::read_write;
  bool drained = false;  ///< The owner will ask the holder to drain when it revokes the ticket.
  std::vector<RemoteBuffer> buffers;
  /// The tags index `buffers`. In a buffer that isn't lent, the offsets are salted addresses.
  Layout layout;

  std::string encode() const;
  static Grant read(Reader& in);
};

/// Asks one of the owner's backends for the handle or the keys of a buffer. Only that backend reads the result.
struct ExportMemoryCall {
  TicketProof ticket;
  std::uint32_t buffer_index = 0;  ///< In the ticket's grant.
  std::uint64_t position = 0;      ///< Where to go on, in a buffer that takes several handles.
  std::string transport;

  std::string encode() const;
  static ExportMemoryCall read(Reader& in);
};

/// Asks a holder to reply once none of its direct copies through a revoked ticket is in flight.
struct DrainCall {
  TicketId ticket{};
  bool owner_is_closing = false;

  std::string encode() const;
  static DrainCall read(Reader& in);
};

/// The NICs at the two ends of a rail, as the holder sees them.
struct NicPair {
  std::uint8_t ours = 0;
  std::uint8_t theirs = 0;

  auto operator<=>(const NicPair&) const = default;
};

/// Asks the owner to connect queue pairs to the holder's. The result is the address of the owner's.
struct RailCall {
  std::string transport;
  std::uint64_t epoch = 0;
  NicPair pair;
  std::uint8_t queues = 0;  ///< With 0, the owner instead closes its end of the rail, which has that address.
  std::string address;

  std::string encode() const;
  static RailCall read(Reader& in);
};

/// Asks the owner to apply an atomic to a word of a ticket. The result is the old word, or 0 for a signal.
struct AtomicCall {
  TicketProof ticket;
  std::uint64_t offset = 0;
  Atomic atomic;
  bool is_signal = false;

  std::string encode() const;
  static AtomicCall read(Reader& in);
};

/// Returns the address and the tag of the word at an offset of a ticket. Throws unless it is whole and aligned.
std::pair<std::uint64_t, std::uint32_t> locate_word(const Layout& layout, std::uint64_t offset);

}  // namespace crossdock
