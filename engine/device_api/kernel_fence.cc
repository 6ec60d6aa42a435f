#include "engine/device_api/kernel_fence.h"

#include "engine/os/executor.h"
#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock::device_api {

KernelFence::KernelFence(std::shared_ptr<KernelMemory> memory)
    : memory_(std::move(memory)), thread_(os::start_thread("crossdock-fence", [this] { run(); })) {}

void KernelFence::close_peer(std::uint32_t index, std::vector<Loan> loans) { add({index, std::move(loans)}); }

void KernelFence::fail_channel() { add({}); }

void KernelFence::add(Job job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

void KernelFence::finish(Duration timeout) {
  give_up_at_ = deadline_after(timeout);
  {
    const std::scoped_lock lock(mutex_);
    finishing_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

void KernelFence::run() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return finishing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      carry_out(job);
    } catch (const std::exception& error) {
      // A kernel may still store through the loans. So the owner's revoke must not succeed while this process lives.
      [[maybe_unused]] const auto* leaked = new std::pair(memory_, std::move(job.loans));
      // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks)
      log(LogLevel::error,
          fmt::format("a device channel can't stop its kernels, and keeps their memory: {}", error.what()));
    }
  }
}

void KernelFence::carry_out(const Job& job) {
  if (!job.peer) return memory_->mark_failed();
  memory_->close_peer(*job.peer);
  if (job.loans.empty()) return;
  for (const Instant began = Clock::now(); memory_->has_puts_inside(*job.peer);) {
    if (Clock::now() > give_up_at_.load()) {
      throw Error(Fault::timeout, fmt::format("a put to peer {} has not ended", *job.peer));
    }
    std::this_thread::sleep_for(poll_interval(Clock::now() - began));
  }
}

}  // namespace crossdock::device_api
