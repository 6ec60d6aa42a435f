#pragma once

#include <vector>

#include "engine/transport/sub_transfer.h"

namespace crossdock {

/// A link's right to copy one bounded piece of a sub-transfer directly. While the scope lives, the transfer can't end,
/// and no revoke of its tickets returns. The sub-transfer must outlive it.
class CopyScope {
 public:
  /// Covers from 1 to `max_bytes` bytes at `offset`, in about `max_blocks` of the owner's blocks at most. Throws if a
  /// ticket is revoked or the owner is gone.
  CopyScope(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t max_bytes,
            std::uint64_t max_blocks = 1 << 15);
  ~CopyScope() { leave(); }
  CopyScope(const CopyScope&) = delete;
  CopyScope& operator=(const CopyScope&) = delete;

  /// False if the transfer is ending, in which case nothing may be touched.
  explicit operator bool() const { return static_cast<bool>(access_); }

  std::uint64_t nbytes() const { return remote_.nbytes(); }
  const Layout& local() const { return nbytes() == sub_transfer_.nbytes() ? sub_transfer_.local : local_; }
  const Layout& remote() const { return remote_; }
  const Layout& source() const { return sub_transfer_.action == Action::write ? local() : remote(); }
  const Layout& target() const { return sub_transfer_.action == Action::write ? remote() : local(); }
  pid_t owner_pid() const { return inflight_->owner_pid(); }

  void shorten(std::uint64_t length);

  /// Called after the copy. Throws if the owner has gone meanwhile, since then nothing arrived.
  void confirm() const { inflight_->check_owner(); }

 private:
  void locate(const Layout& wanted, std::uint64_t max_blocks);
  void leave();

  const SubTransfer& sub_transfer_;
  std::uint64_t offset_;
  AccessGuard::Ref access_;
  Layout local_;
  Layout remote_;
  InflightCount* inflight_ = nullptr;           ///< Of the first ticket.
  std::vector<InflightCount*> other_inflight_;  ///< Of any others, sorted.
};

}  // namespace crossdock
