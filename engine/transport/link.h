#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "crossdock/layout.h"
#include "crossdock/memory.h"
#include "engine/device/atomic.h"
#include "engine/memory/access_guard.h"
#include "engine/memory/control_page.h"
#include "engine/os/executor.h"
#include "engine/wire/ticket.h"

namespace crossdock {

struct TransferState;
class Link;

/// The most that the thread which posts a transfer copies itself.
inline constexpr std::uint64_t kInlineBytes = 64 << 10;

enum class Action : std::uint8_t { write = 1, read = 2, atomic = 3 };

/// One ticket, as a link reaches it. Immutable.
struct Target {
  Credential credential;
  /// For direct links: where the ticket's bytes are, by the addresses that the routes gave.
  Layout located;
  std::shared_ptr<InflightCount> claim;
  /// The ticket's own offsets, tagged 0 in host memory and from 1 up on each of the owner's GPUs.
  Layout kinds;
};

/// The part of a transfer that one link carries. Validated, and immutable once posted.
struct SubTransfer {
  Action action = Action::write;
  Atomic atomic;
  Place place;    ///< Of the local memory.
  Layout local;   ///< Addresses.
  Layout remote;  ///< Offsets in tickets; the tags index `targets`.
  SmallVector<std::shared_ptr<const Target>> targets;
  Link* link = nullptr;
  /// Local memory may be touched only from inside it. It closes when the transfer is to end.
  std::shared_ptr<AccessGuard> guard;
  std::shared_ptr<TransferState> operation;

  /// Guarded by the endpoint's lock: what its link has yet to report, and what it has handed back.
  mutable std::uint64_t unmoved = 0;
  mutable std::uint64_t stranded = 0;

  std::uint64_t nbytes() const { return remote.nbytes(); }

  /// A link reports each byte once, after it has left the guard. These take the endpoint's lock.
  void report_moved(std::uint64_t bytes, std::uint64_t old_word = 0) const;
  void report_failure(const std::exception& error) const;
  /// About how many runs it has in the owner's memory.
  std::uint64_t owner_runs() const;
  /// How many of these bytes, from the first on, lie in one ticket and in one kind of the owner's memory.
  std::uint64_t uniform_length(std::uint64_t offset, std::uint64_t length) const;
};

using SubTransfers = SmallVector<std::shared_ptr<const SubTransfer>>;

struct Posted {
  /// Set if the sub_transfer is done already, in which case the link reports nothing. An atomic's old word, or 0.
  std::optional<std::uint64_t> result;
  /// Set if the link has not taken the sub_transfer, and the posting thread is to call `copy_now`.
  bool copy_now = false;
  /// Otherwise the task that carries it on, which the core wakes.
  std::shared_ptr<os::Task> task;
  /// Whether its next step is short enough for the posting thread to take.
  bool start_here = false;
  /// How long a waiting thread should take its steps before it sleeps.
  Duration spin{};
};

/// One way to move bytes. Its methods never block, and all but `copy_now` are called under the endpoint's lock.
class Link {
 public:
  Link(std::string_view transport, std::string_view path) : transport_(transport), path_(path) {}
  virtual ~Link() = default;

  std::string_view transport() const { return transport_; }
  std::string_view path() const { return path_; }

  /// Whether its addresses are this process's own. It then takes atomics; if not, the owner is asked to apply them.
  virtual bool maps_memory() const { return false; }
  /// Whether this sub_transfer had better go as messages of the same backend.
  virtual bool declines(const SubTransfer& /*sub_transfer*/) const { return false; }
  /// Takes any number of sub_transfers. With `may_copy`, the sub_transfer is small and the posting thread may move it.
  virtual Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) = 0;
  /// Moves a sub_transfer that `post` left to the posting thread, in order, without the endpoint's lock. Returns false
  /// if its transfer is ending, and throws if the copy fails.
  virtual bool copy_now(const SubTransfer& /*sub_transfer*/) const { return false; }
  /// The sub_transfer's transfer has failed, and its guard is closed.
  virtual void abandon(const SubTransfer& /*sub_transfer*/) {}
  /// When the peer last did its part for this sub_transfer or those ahead of it; kNever if the peer has no part.
  virtual Instant last_progress(const SubTransfer& /*sub_transfer*/) const { return kNever; }

 private:
  std::string_view transport_;
  std::string_view path_;
};

/// A direct link's right to copy one bounded piece of a sub_transfer. While it lives, the transfer can't end and no
/// revoke of its tickets returns. The sub_transfer must outlive it.
class CopyScope {
 public:
  /// Covers from 1 to `max_bytes` bytes at `offset`, in about `max_blocks` of the owner's blocks at most. Throws if a
  /// ticket is revoked or the owner is gone.
  CopyScope(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t max_bytes,
            std::uint64_t max_blocks = 1 << 15);
  ~CopyScope() { leave(); }
  CopyScope(const CopyScope&) = delete;
  CopyScope& operator=(const CopyScope&) = delete;

  /// False if the transfer is ending: nothing may be touched.
  explicit operator bool() const { return static_cast<bool>(pass_); }
  std::uint64_t nbytes() const { return remote_.nbytes(); }
  const Layout& local() const { return nbytes() == sub_transfer_.nbytes() ? sub_transfer_.local : local_; }
  const Layout& remote() const { return remote_; }
  const Layout& source() const { return sub_transfer_.action == Action::write ? local() : remote(); }
  const Layout& target() const { return sub_transfer_.action == Action::write ? remote() : local(); }
  pid_t owner_pid() const { return claim_->owner_pid(); }

  void shorten(std::uint64_t length);
  /// After the copy: throws if the owner has gone meanwhile, since then nothing arrived.
  void confirm() const { claim_->check_owner(); }

 private:
  void locate(const Layout& wanted, std::uint64_t max_blocks);
  void leave();

  const SubTransfer& sub_transfer_;
  std::uint64_t offset_;
  AccessGuard::Ref pass_;
  Layout local_;
  Layout remote_;
  InflightCount* claim_ = nullptr;
  std::vector<InflightCount*> more_claims_;
};

}  // namespace crossdock
