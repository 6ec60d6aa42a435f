#include "backends/cuda_ipc/kernel_link.h"

#include "engine/os/cursor.h"

namespace crossdock {
namespace {

// Longer than most kernels. Napping instead would add as much to a transfer as a small one takes.
constexpr Duration kSpin = 2ms;
// A GPU copies about this much in the time that a launch takes.
constexpr std::uint64_t kLaunchBytes = 4 << 20;
// Kernels with no cap run one after another, so more of them in flight would only hold up a shorter transfer.
constexpr std::uint64_t kBytesAhead = 192 << 20;
// Kernels beyond the queue's depth, for transfers that are shorter than some in flight.
constexpr std::uint64_t kSpareKernels = 2;

}  // namespace

KernelLink::KernelLink(const BackendContext& context, int device, unsigned sms, std::uint64_t max_bytes)
    : Link("cuda_ipc", "kernel"),
      device_(device),
      sms_(sms),
      max_bytes_(max_bytes),
      depth_(context.settings.queue_depth),
      task_(std::make_shared<os::FunctionTask>(context.workers, [this] { return take_turn(); })),
      jobs_(kLaunchBytes) {}

Posted KernelLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool /*may_copy*/) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back({sub_transfer});
  return {.task = task_, .start_here = true, .spin = kSpin};
}

os::Next KernelLink::take_turn() {
  {
    const std::scoped_lock lock(mutex_);
    for (; !posted_.empty(); posted_.pop_front()) {
      const std::uint64_t nbytes = posted_.front().sub_transfer->nbytes();
      jobs_.push_back(nbytes, std::move(posted_.front()));
    }
  }
  flights_.remove_if(land);
  while (!jobs_.empty() && has_room_for(*jobs_.front().sub_transfer)) {
    Job& job = jobs_.front();
    const std::uint64_t before = job.launched;
    const std::size_t flights = flights_.size();
    if (!launch(job)) break;
    flights_.size() > flights ? jobs_.end_turn(job.launched - before, job.launched == job.sub_transfer->nbytes())
                              : jobs_.pop_front();
    last_launch_ = Clock::now();
  }
  return jobs_.empty() && flights_.empty() ? os::Next{} : os::Next::poll(last_launch_, kSpin);
}

// The kernels of longer transfers don't count against a shorter one.
bool KernelLink::has_room_for(const SubTransfer& sub_transfer) const {
  std::uint64_t kernels = 0;
  std::uint64_t bytes = 0;
  for (const InflightSlice& flight : flights_) {
    if (flight.sub_transfer->nbytes() > sub_transfer.nbytes()) continue;
    ++kernels;
    bytes += flight.scope->nbytes();
  }
  const bool saturated = sms_ == 0 && kernels > 1 && bytes >= kBytesAhead;
  return !saturated && kernels < depth_ && flights_.size() < depth_ + kSpareKernels;
}

bool KernelLink::land(InflightSlice& flight) {
  try {
    if (!flight.kernel->done()) return false;
    flight.scope->confirm();
    const std::uint64_t bytes = flight.scope->nbytes();
    const std::uint64_t old_word = flight.kernel->value();
    flight.kernel.reset();
    flight.scope.reset();
    report_completed(*flight.sub_transfer, bytes, old_word);
  } catch (const std::exception& error) {
    report_failed(*flight.sub_transfer, error);
  }
  return true;
}

bool KernelLink::launch(Job& job) {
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
                 : gpu().copy(device_, scope->source(), scope->target(), sms_);
      if (!kernel) return false;
      job.launched += scope->nbytes();
      flights_.push_back({job.sub_transfer, std::move(scope), std::move(kernel)});
      return true;
    }
  } catch (const std::exception& error) {
    report_failed(sub_transfer, error);
  }
  return true;
}

void KernelLink::clear() {
  flights_.clear();
  jobs_.take_all();
  posted_.clear();
}

}  // namespace crossdock
