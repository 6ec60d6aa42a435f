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
// Kernels with a cap on their SMs run side by side. Between GPUs, one that has this many bytes therefore runs alone.
constexpr std::uint64_t kMaxBytesInFlightToPeers = 32 << 20;
// These limits keep a kernel to a few milliseconds, since a revoke or a cancel waits for the kernels in flight.
constexpr std::uint64_t kMaxBytesWithinGpu = 1 << 30;
constexpr std::uint64_t kMaxBytesOverLink = 256 << 20;

unsigned sms_for(KernelLink::Reach reach, std::uint64_t cap) {
  if (reach == KernelLink::Reach::host) return sms_for_host_copy(cap);
  return reach == KernelLink::Reach::other_gpu && cap == 0 ? Gpu::kSmsForPeerCopies : static_cast<unsigned>(cap);
}

}  // namespace

KernelLink::KernelLink(const BackendContext& context, int device, Reach reach)
    : GpuLink("cuda_ipc", "kernel"),
      device_(device),
      reach_(reach),
      max_sms_(sms_for(reach, context.settings.cuda_max_sms)),
      max_bytes_(reach == Reach::same_gpu ? kMaxBytesWithinGpu : kMaxBytesOverLink),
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
  const bool saturated = reach_ == Reach::other_gpu ? bytes >= kMaxBytesInFlightToPeers
                                                    : max_sms_ == 0 && kernels > 1 && bytes >= kMaxBytesInFlight;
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
      std::unique_ptr<GpuWork> kernel =
          atomic ? gpu().apply(device_, sub_transfer.atomic, Cursor(scope->remote()).address()) : copy(*scope);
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

std::unique_ptr<GpuWork> KernelLink::copy(CopyScope& scope) const {
  scope.shorten(fit_one_copy(scope.remote(), 0, max_bytes_));
  if (reach_ != Reach::other_gpu || !has_long_runs(scope.source(), scope.target())) {
    return gpu().copy(device_, scope.source(), scope.target(), max_sms_);
  }
  scope.shorten(std::min(scope.source().fit(0, scope.nbytes(), Gpu::kMaxDriverRuns),
                         scope.target().fit(0, scope.nbytes(), Gpu::kMaxDriverRuns)));
  return gpu().copy_by_driver(device_, scope.source(), scope.target());
}

void KernelLink::clear() {
  inflight_.clear();
  jobs_.take_all();
  posted_.clear();
}

}  // namespace crossdock
