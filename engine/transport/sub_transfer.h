#pragma once

// What the engine gives a link to move.

#include <memory>
#include <vector>

#include "crossdock/layout.h"
#include "crossdock/memory.h"
#include "crossdock/span.h"
#include "engine/device/atomic.h"
#include "engine/memory/access_guard.h"
#include "engine/memory/control_page.h"
#include "engine/wire/data_frames.h"
#include "engine/wire/ticket.h"

namespace crossdock {

class Link;
class LinkHost;
class TransferState;

/// The most bytes that the thread which posts a transfer copies itself.
inline constexpr std::uint64_t kInlineBytes = 64 << 10;

/// What a backend keeps of a peer's buffer that it has imported: a mapping, or remote keys. Only that backend knows the
/// derived type. The engine destroys it on the blocking pool, once nothing uses it.
class ImportedMemory {
 public:
  virtual ~ImportedMemory() = default;
};

/// One opened ticket, as links reach it from one kind of local memory. Immutable.
struct Target {
  Credential credential;
  /// Where the ticket's bytes are, by the addresses that the imports gave. The tags index `imports`.
  Layout located;
  /// By the grant's buffers. An entry is null if its buffer needed no import.
  std::vector<const ImportedMemory*> imports;
  std::shared_ptr<InflightCount> inflight;
  /// The ticket's own offsets, tagged 0 in host memory, and from 1 up on each of the owner's GPUs.
  Layout kinds;
};

/// The part of a transfer that one link carries. The engine has validated it, and it is immutable once posted.
struct SubTransfer {
  /// A link touches local memory only from inside this guard, which closes when the transfer is to end. The pointer
  /// keeps the transfer and its peer alive, and so comes before what needs them.
  std::shared_ptr<AccessGuard> guard;
  Action action = Action::write;
  bool may_compress = true;
  Atomic atomic;
  Place place;    ///< Of the local memory.
  Layout local;   ///< Addresses. The tags index `regions`.
  Layout remote;  ///< Offsets in tickets. The tags index `targets`.
  SmallVector<std::shared_ptr<const Target>> targets;
  /// A link reads these only under the peer's lock, and only while the guard is open.
  const Span::Sources* regions = nullptr;
  Link* link = nullptr;
  LinkHost* host = nullptr;

  // Only the host uses these, under the peer's lock.
  TransferState* transfer = nullptr;
  mutable std::uint64_t unreported = 0;  ///< Bytes that the link has yet to report.
  mutable std::uint64_t rerouted = 0;    ///< Bytes that the link has handed back.

  std::uint64_t nbytes() const { return remote.nbytes(); }

  /// About how many runs the bytes have in the owner's memory.
  std::uint64_t owner_runs() const;
  /// How many of these bytes, from the first on, lie in one ticket and in one kind of the owner's memory.
  std::uint64_t uniform_length(std::uint64_t offset, std::uint64_t length) const;
};

using SubTransfers = SmallVector<std::shared_ptr<const SubTransfer>>;

}  // namespace crossdock
