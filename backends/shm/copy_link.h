#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/transport/backend.h"
#include "engine/transport/fair_queue.h"

namespace crossdock {

/// A link on which the holder's own threads copy. A large sub_transfer is shared out among the workers, chunk by chunk.
class CopyLink final : public Link {
 public:
  /// Copies all of a scope, or throws.
  using Copy = void (*)(const SubTransfer&, const CopyScope&);

  CopyLink(const BackendContext& context, std::string_view path, Copy copy, bool mapped);

  bool maps_memory() const override { return mapped_; }
  bool declines(const SubTransfer& sub_transfer) const override;
  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  bool copy_now(const SubTransfer& sub_transfer) const override {
    return carry(sub_transfer, 0, sub_transfer.nbytes()).has_value();
  }
  void clear();

 private:
  struct Job {
    std::shared_ptr<const SubTransfer> sub_transfer;
    std::uint64_t claimed = 0;
    std::atomic<std::uint64_t> copied = 0;
  };

  /// Returns an atomic's old word or 0; nothing if the transfer is ending.
  std::optional<std::uint64_t> carry(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t end) const;
  os::Next take_turn();

  Copy copy_;
  bool mapped_;
  std::vector<std::shared_ptr<os::Task>> seats_;
  std::size_t next_seat_ = 0;
  std::mutex mutex_;
  FairQueue<std::shared_ptr<Job>> jobs_;
};

void copy_mapped(const SubTransfer& sub_transfer, const CopyScope& scope);
void copy_across_processes(const SubTransfer& sub_transfer, const CopyScope& scope);

}  // namespace crossdock
