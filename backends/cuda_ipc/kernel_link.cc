#include "backends/cuda_ipc/kernel_link.h"

#include "engine/os/cursor.h"
#include "engine/os/mutex.h"

namespace crossdock {
namespace {

// The task polls for longer than most kernels run. Sleeping would double the latency of a small transfer.
constexpr Duration kSpinTime = 2ms;
// A GPU copies about this much in the time that a launch takes.
constexpr std::uint64_t kLaunchBytes = 4 << 20;
// Kernels that use all SMs run one after another, so more bytes in flight would only delay a shorter transfer.
constexpr std::uint64_t kMaxBytesInFlight = 192 << 20;
// This many kernels may exceed the queue depth, for transfers that are shorter than one in flight.
constexpr std::uint64_t kSpareKernels = 2;

}  // namespace

KernelLink::KernelLink(const BackendContext& context, int device, unsigned max_sms, std::uint64_t max_bytes)
    : Link("cuda_ipc", "kernel"),
      device_(device),
      max_sms_(max_sms),
      max_bytes_(max_bytes),
      depth_(context.settings.queue_depth),
      task_(std::make_shared<os::FunctionTask>(context.workers, [this] { return step(); })),
      jobs_(kLaunchBytes) {}

Posted KernelLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool /*may_copy*/) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back({sub_transfer});
  return {.task = task_, .start_here = true, .spin = kSpinTime};
}

os::Next KernelLink::step() {
  {
    const std::scoped_lock lock(mutex_);
    for (; !posted_.empty(); posted_.pop_front()) {
      const std::uint64_t nbytes = posted_.front().sub_transfer->nbytes();
      jobs_.push_back(nbytes, std::move(posted_.front()));
    }
  }
  inflight_.remove_if(poll_completion);
  while (!jobs_.empty() && has_room_for(*jobs_.front().sub_transfer)) {
    Job& job = jobs_.front();
    const std::uint64_t before = job.launched;
    const std::size_t inflight_before = inflight_.size();
    if (!launch(job)) break;
    inflight_.size() > inflight_before
        ? jobs_.charge_front(job.launched - before, job.launched == job.sub_transfer->nbytes())
        : jobs_.pop_front();
    last_launch_ = Clock::now();
  }
  return jobs_.empty() && inflight_.empty() ? os::Next{} : os::Next::poll(last_launch_, kSpinTime);
}

// The kernels of longer transfers don't count against a shorter one.
bool KernelLink::has_room_for(const SubTransfer& sub_transfer) const {
  std::uint64_t kernels = 0;
  std::uint64_t bytes = 0;
  for (const InflightSlice& slice : inflight_) {
    if (slice.sub_transfer->nbytes() > sub_transfer.nbytes()) continue;
    ++kernels;
    bytes += slice.scope->nbytes();
  }
  const bool saturated = max_sms_ == 0 && kernels > 1 && bytes >= kMaxBytesInFlight;
  return !saturated && kernels < depth_ && inflight_.size() < depth_ + kSpareKernels;
}

bool KernelLink::poll_completion(InflightSlice& slice) {
  try {
    if (!slice.kernel->done()) return false;
    slice.scope->confirm();
    const std::uint64_t bytes = slice.scope->nbytes();
    const std::uint64_t old_word = slice.kernel->value();
    slice.kernel.reset();
    slice.scope.reset();
    report_completed(*slice.sub_transfer, bytes, old_word);
  } catch (const std::exception& error) {
    report_failed(*slice.sub_transfer, error);
  }
  return true;
}

bool KernelLink::launch(Job& job) {
  os::assert_no_lock_held();
  const SubTransfer& sub_transfer = *job.sub_transfer;
  try {
    const bool atomic = sub_transfer.action == Action::atomic;
    auto scope = std::make_unique<CopyScope>(
        sub_transfer, job.launched,
        atomic ? sub_transfer.nbytes() : fit_one_copy(sub_transfer.local, job.launched, max_bytes_));
    if (*scope) {
      scope->shorten(fit_one_copy(scope->remote(), 0, max_bytes_));
      std::unique_ptr<GpuWork> kernel =
          atomic ? gpu().apply(device_, sub_transfer.atomic, Cursor(scope->remote()).address())
                 : gpu().copy(device_, scope->source(), scope->target(), max_sms_);
      if (!kernel) return false;
      job.launched += scope->nbytes();
      inflight_.push_back({job.sub_transfer, std::move(scope), std::move(kernel)});
      return true;
    }
  } catch (const std::exception& error) {
    report_failed(sub_transfer, error);
  }
  return true;
}

void KernelLink::clear() {
  inflight_.clear();
  jobs_.take_all();
  posted_.clear();
}

}  // namespace crossdock
