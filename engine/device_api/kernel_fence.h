#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <optional>
#include <thread>
#include <vector>

#include "engine/device_api/kernel_memory.h"
#include "engine/os/clock.h"

namespace crossdock::device_api {

/// Tells kernels that a peer has gone or that the channel has failed, and ends a peer's loans once no kernel can store
/// through them. That waits for the GPU, so it has a thread of its own, and the proxy goes on. Thread-safe.
class KernelFence {
 public:
  explicit KernelFence(std::shared_ptr<KernelMemory> memory);
  ~KernelFence() { finish({}); }
  KernelFence(const KernelFence&) = delete;
  KernelFence& operator=(const KernelFence&) = delete;

  /// These two return at once.
  void close_peer(std::uint32_t index, std::vector<Loan> loans);
  void fail_channel();
  /// Does what has been asked, and stops the thread. Loans that a kernel still uses after `timeout` never end.
  void finish(Duration timeout);

 private:
  struct Job {
    std::optional<std::uint32_t> peer;  ///< Without one, the job fails the channel.
    std::vector<Loan> loans;
  };

  void add(Job job);
  void run();
  void carry_out(const Job& job);

  const std::shared_ptr<KernelMemory> memory_;
  std::atomic<Instant> give_up_at_ = kNever;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool finishing_ = false;
  std::thread thread_;
};

}  // namespace crossdock::device_api
