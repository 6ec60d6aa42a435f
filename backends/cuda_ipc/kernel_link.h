#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>

#include "engine/transport/fair_queue.h"
#include "engine/transport/mapped_backend.h"

namespace crossdock {

/// Copies mapped memory with one GPU's gather-scatter kernel. A sub-transfer takes one kernel unless it is huge.
///
/// The link serves all peers, so several threads may post at once. Posting only queues the sub-transfer, and the link's
/// task launches the kernels with no lock held.
class KernelLink final : public Link {
 public:
  /// Each kernel copies at most `max_bytes` on at most `max_sms` SMs. If `max_sms` is 0, a kernel may use them all.
  KernelLink(const BackendContext& context, int device, unsigned max_sms, std::uint64_t max_bytes);

  bool maps_memory() const override { return true; }
  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  /// Waits for the kernels in flight, and drops every sub-transfer. The endpoint's threads must have stopped.
  void clear();

 private:
  struct Job {
    std::shared_ptr<const SubTransfer> sub_transfer;
    std::uint64_t launched = 0;  ///< Bytes that kernels have been launched for.
  };
  /// Members are destroyed in reverse order, so the kernel ends before its scope does.
  struct InflightSlice {
    std::shared_ptr<const SubTransfer> sub_transfer;
    std::unique_ptr<CopyScope> scope;
    std::unique_ptr<GpuWork> kernel;
  };

  os::Next step();
  bool has_room_for(const SubTransfer& sub_transfer) const;
  /// Returns whether the kernel has ended, and if so reports the result.
  static bool poll_completion(InflightSlice& slice);
  /// Launches the job's next slice. Returns false if the GPU can't take another kernel now. Adds nothing to `inflight_`
  /// if the transfer is ending or has failed.
  bool launch(Job& job);

  int device_;
  unsigned max_sms_;
  std::uint64_t max_bytes_;
  std::uint64_t depth_;
  std::shared_ptr<os::Task> task_;
  std::mutex mutex_;  ///< Guards `posted_`.
  std::deque<Job> posted_;
  // Only the task's steps touch these.
  FairQueue<Job> jobs_;
  std::list<InflightSlice> inflight_;
  Instant last_launch_;
};

}  // namespace crossdock
