#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "engine/os/executor.h"
#include "engine/transport/sub_transfer.h"

namespace crossdock {

/// What a link has done with a sub-transfer that it was given.
struct Posted {
  /// The link has applied an atomic to host memory, and this is the old word. The link reports nothing more.
  std::optional<std::uint64_t> old_word;
  /// The link has not taken the sub-transfer. The engine calls `copy_now` once it has let go of the lock.
  bool copy_now = false;
  /// Otherwise, the task that carries the sub-transfer on, if there is one yet. The engine wakes it.
  std::shared_ptr<os::Task> task;
  /// The task's next step is short enough for the posting thread to take.
  bool start_here = false;
  /// How long a thread that waits for the transfer should take the task's steps before it sleeps.
  Duration spin{};
};

/// One way to move bytes. It reports to the sub-transfer's LinkHost.
///
/// Its methods never block. The engine calls all but the two that copy under the lock of the sub-transfer's peer. A
/// link that serves several peers is therefore called by several threads at once.
class Link {
 public:
  /// Both names must be string literals, since ended transfers keep them.
  Link(std::string_view transport, std::string_view path) : transport_(transport), path_(path) {}
  virtual ~Link() = default;

  std::string_view transport() const { return transport_; }
  std::string_view path() const { return path_; }

  /// Whether the link's addresses are this process's own. If so it takes atomics; if not, the owner applies them.
  virtual bool maps_memory() const { return false; }

  /// Whether the sub-transfer had better go as messages of the same backend.
  virtual bool declines(const SubTransfer& /*sub_transfer*/) const { return false; }

  /// Takes any number of sub-transfers. With `may_copy`, this one is small and the calling thread may move it.
  virtual Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) = 0;

  /// Moves, in order, a sub-transfer that `post` has left to the calling thread. Returns false if the transfer is
  /// ending, and throws if the copy fails.
  virtual bool copy_now(const SubTransfer& /*sub_transfer*/) const { return false; }

  /// Copies one small run of host memory, with no sub-transfer made for it. The caller has entered `inflight`. Returns
  /// false if the link can't, and the run is then posted as usual.
  virtual bool copy_run(Action /*action*/, std::uint64_t /*local*/, std::uint64_t /*remote*/, std::uint64_t /*nbytes*/,
                        const InflightCount& /*inflight*/) const noexcept {
    return false;
  }
  virtual bool copies_runs() const { return false; }

  /// The sub-transfer's transfer has failed, and its guard is closed.
  virtual void abandon(const SubTransfer& /*sub_transfer*/) {}

  /// When the peer last did its part for this sub-transfer or those ahead of it; kNever if the peer has no part.
  virtual Instant last_progress(const SubTransfer& /*sub_transfer*/) const { return kNever; }

 private:
  std::string_view transport_;
  std::string_view path_;
};

}  // namespace crossdock
