#include "engine/channel/gpu_writes.h"

#include <algorithm>

#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// This many of the driver's copies cost about as much to queue as a kernel and its table.
constexpr std::uint64_t kFewRuns = 4;
// The launcher's other slots are left for ordinary transfers and other channels.
constexpr std::size_t kMaxCopiesInFlight = 6;
// Kernels in separate streams run side by side, and each may take its cap of SMs. A second one hides the launch.
constexpr std::ptrdiff_t kMaxKernelsInFlight = 2;

bool suits_driver(const Layout& from, const Layout& to) {
  const std::uint64_t runs = std::max(from.runs(), to.runs());
  return runs <= kFewRuns || (runs <= Gpu::kMaxDriverRuns && has_long_runs(from, to));
}

}  // namespace

void GpuWrites::add(SpanWrite write, std::shared_ptr<const MappedTarget> mapped) {
  if (empty()) last_progress_ = Clock::now();
  waiting_.push_back({std::move(write), std::move(mapped)});
}

void GpuWrites::progress() {
  const std::pair before(waiting_.size(), copying_.size());
  for (auto at = copying_.begin(); at != copying_.end();) at = poll(*at) ? copying_.erase(at) : std::next(at);
  while (!waiting_.empty() && copying_.size() < kMaxCopiesInFlight && launch(waiting_.front())) {
    waiting_.front().work ? copying_.splice(copying_.end(), waiting_, waiting_.begin()) : waiting_.pop_front();
  }
  if (empty()) return;
  const Instant now = Clock::now();
  if (before != std::pair(waiting_.size(), copying_.size())) last_progress_ = now;
  if (now - last_progress_ > timeout_) time_out();
}

// A copy that has started can't be stopped, and still reads its source. So its write ends only when the copy does.
void GpuWrites::time_out() {
  const Error error(Fault::timeout,
                    fmt::format("the GPU finished no copy for {}; other kernels may fill it", in_seconds(timeout_)));
  for (const Copy& copy : copying_) fail_target_(copy.write.write.target, error);
  for (const Copy& copy : std::exchange(waiting_, {})) on_ended_(copy.write.write, &error);
  last_progress_ = Clock::now();
}

bool GpuWrites::launch(Copy& copy) {
  const MappedTarget& mapped = *copy.mapped;
  InflightCount& inflight = *mapped.route->inflight;
  if (!inflight.try_enter()) {
    // A transfer finds out why. If only a control connection was lost, it succeeds.
    transfers_.start(copy.write);
    return true;
  }
  Entered entered(&inflight);
  const Layout& from = copy.write.from.layout();
  if (from.nbytes() == 0) {
    count(copy);
    return true;
  }
  Layout to;
  for (Pattern pattern : copy.write.to.layout().patterns()) {
    pattern.shift(mapped.shift);
    to.append(std::move(pattern));
  }
  copy.is_kernel = !suits_driver(from, to);
  if (copy.is_kernel && std::ranges::count_if(copying_, &Copy::is_kernel) >= kMaxKernelsInFlight) return false;
  try {
    const int device = mapped.link->device();
    copy.work =
        copy.is_kernel ? gpu().copy(device, from, to, mapped.link->max_sms()) : gpu().copy_by_driver(device, from, to);
  } catch (const std::exception& failure) {
    const Error error = as_error(failure);
    on_ended_(copy.write.write, &error);
    return true;
  }
  if (copy.work) copy.entered = std::move(entered);
  return copy.work != nullptr;
}

bool GpuWrites::poll(Copy& copy) {
  try {
    if (!copy.work->done()) return false;
    copy.entered->check_owner();
  } catch (const std::exception& failure) {
    copy.work.reset();
    const Error error = as_error(failure);
    on_ended_(copy.write.write, &error);
    return true;
  }
  count(copy);
  return true;
}

void GpuWrites::count(Copy& copy) {
  const Channel::Write& write = copy.write.write;
  const MappedTarget& mapped = *copy.mapped;
  if (write.add != 0) {
    if (!mapped.counters_route || !mapped.counters_route->inflight->try_enter()) {
      copy.write.drop_bytes();
      return transfers_.start(copy.write);
    }
    const Entered entered(mapped.counters_route->inflight.get());
    std::atomic_ref(os::pointer<std::uint64_t>(mapped.counters)[write.counter]).fetch_add(write.add);
  }
  on_ended_(write, nullptr);
}

bool GpuWrites::any_of(const WriteFilter& chosen) const {
  const auto is_chosen = [&](const Copy& copy) { return chosen(copy.write.write); };
  return std::ranges::any_of(waiting_, is_chosen) || std::ranges::any_of(copying_, is_chosen);
}

void GpuWrites::cancel_waiting(const WriteFilter& chosen) {
  const Error cancelled(Fault::cancelled, "it was cancelled");
  waiting_.remove_if([&](const Copy& copy) {
    if (!chosen(copy.write.write)) return false;
    on_ended_(copy.write.write, &cancelled);
    return true;
  });
}

}  // namespace crossdock
