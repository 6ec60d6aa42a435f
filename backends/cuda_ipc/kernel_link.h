#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>

#include "engine/transport/fair_queue.h"
#include "engine/transport/gpu_link.h"
#include "engine/transport/mapped_backend.h"

namespace crossdock {

/// Copies mapped memory with one GPU's gather-scatter kernel. A sub-transfer takes one kernel unless it is huge.
/// Between two GPUs, long runs go by the driver's copies instead.
///
/// The link serves all peers, so several threads may post at once. Posting only queues the sub-transfer, and the link's
/// task launches the kernels with no lock held.
class KernelLink final : public GpuLink {
 public:
  /// Where the memory is that isn't on the GPU which copies. That decides how many SMs a kernel can keep busy.
  enum class Reach : std::uint8_t { same_gpu, other_gpu, host };

  KernelLink(const BackendContext& context, int device, Reach reach);

  int device() const override { return device_; }
  unsigned max_sms() const override { return max_sms_; }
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
  /// Shortens the scope to what one launch can take, and launches that.
  std::unique_ptr<GpuWork> copy(CopyScope& scope) const;

  int device_;
  Reach reach_;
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
