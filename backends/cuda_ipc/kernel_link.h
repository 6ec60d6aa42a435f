#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>

#include "engine/transport/fair_queue.h"
#include "engine/transport/mapped_backend.h"

namespace crossdock {

/// A link on which one GPU's gather-scatter kernel copies. A sub_transfer is one kernel unless it is huge.
class KernelLink final : public Link {
 public:
  /// `sms` caps each kernel, and `max_bytes` bounds it: a revoke or a cancel waits for those in flight.
  KernelLink(const BackendContext& context, int device, unsigned sms, std::uint64_t max_bytes);

  bool maps_memory() const override { return true; }
  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  void clear();

 private:
  struct Job {
    std::shared_ptr<const SubTransfer> sub_transfer;
    std::uint64_t launched = 0;
  };
  /// Destroyed in reverse: the kernel ends before the scope does.
  struct InflightSlice {
    std::shared_ptr<const SubTransfer> sub_transfer;
    std::unique_ptr<CopyScope> scope;
    std::unique_ptr<GpuWork> kernel;
  };

  os::Next take_turn();
  bool has_room_for(const SubTransfer& sub_transfer) const;
  static bool land(InflightSlice& flight);
  /// Returns false if the GPU has no room for it now. Adds no flight if its transfer is ending.
  bool launch(Job& job);

  int device_;
  unsigned sms_;
  std::uint64_t max_bytes_;
  std::uint64_t depth_;
  std::shared_ptr<os::Task> task_;
  std::mutex mutex_;
  std::deque<Job> posted_;
  // Only the task's steps touch these.
  FairQueue<Job> jobs_;
  std::list<InflightSlice> flights_;
  Instant last_launch_;
};

}  // namespace crossdock
