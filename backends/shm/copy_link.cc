#include "backends/shm/copy_link.h"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kChunkBytes = 1 << 20;
constexpr std::uint64_t kChunkRuns = 1 << 14;
// Caching more than this would only push the application's own data out of the cache.
constexpr std::uint64_t kStreamingBytes = 4 << 20;
// A cross-memory call starts cold on each run, and pins the owner's pages anew. For runs below this size, two copies
// through the ring cost less,
constexpr std::uint64_t kRunWorthPinning = 2048;
// once there are enough of them to pay for waking the owner.
constexpr std::uint64_t kRunsWorthWaking = 256;

auto cross_memory_call(Action action) { return action == Action::write ? process_vm_writev : process_vm_readv; }

void copy_across_processes(Action action, const CopyScope& scope) {
  std::array<iovec, IOV_MAX> here;
  std::array<iovec, IOV_MAX> there;
  for (std::uint64_t done = 0; done < scope.nbytes();) {
    const std::size_t local_runs = os::list_runs(Cursor(scope.local(), done), here);
    const std::size_t remote_runs = os::list_runs(Cursor(scope.remote(), done), there);
    // The call stops at the end of the shorter list.
    const ssize_t moved =
        cross_memory_call(action)(scope.owner_pid(), here.data(), local_runs, there.data(), remote_runs, 0);
    if (moved <= 0) {
      const int number = moved < 0 ? errno : EFAULT;
      scope.confirm();
      if (number == ESRCH) throw owner_gone();
      throw os::SystemError("copy the peer's memory", number);
    }
    done += static_cast<std::uint64_t>(moved);
  }
}

// The caller holds the peer's lock, so the transfer is not ending.
std::uint64_t apply_mapped_atomic(const SubTransfer& sub_transfer) {
  const CopyScope scope(sub_transfer, 0, sub_transfer.nbytes());
  const std::uint64_t old_word = apply_on_host(sub_transfer.atomic, Cursor(scope.remote()).address());
  scope.confirm();
  return old_word;
}

}  // namespace

CopyLink::CopyLink(const BackendContext& context, Method method)
    : Link("shm", method == Method::mapped ? "mapped" : "cross-memory"), method_(method) {
  while (tasks_.size() < context.settings.threads) {
    tasks_.push_back(std::make_shared<os::FunctionTask>(context.workers, [this] { return copy_next_chunk(); }));
  }
}

bool CopyLink::copy_run(Action action, std::uint64_t local, std::uint64_t remote, std::uint64_t nbytes,
                        const InflightCount& inflight) const noexcept {
  os::assert_no_lock_held();
  const iovec here{os::pointer(local), nbytes};
  const iovec there{os::pointer(remote), nbytes};
  if (method_ == Method::cross_memory) {
    return cross_memory_call(action)(inflight.owner_pid(), &here, 1, &there, 1, 0) == static_cast<ssize_t>(nbytes);
  }
  const bool writes = action == Action::write;
  std::memcpy((writes ? there : here).iov_base, (writes ? here : there).iov_base, nbytes);
  return true;
}

bool CopyLink::copy(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t end) const {
  os::assert_no_lock_held();
  while (offset < end) {
    const CopyScope scope(sub_transfer, offset, end - offset);
    if (!scope) return false;
    if (method_ == Method::mapped) {
      os::copy(scope.source(), scope.target(), sub_transfer.nbytes() >= kStreamingBytes);
    } else {
      copy_across_processes(sub_transfer.action, scope);
    }
    scope.confirm();
    offset += scope.nbytes();
  }
  return true;
}

bool CopyLink::declines(const SubTransfer& sub_transfer) const {
  if (method_ == Method::mapped) return false;
  const std::uint64_t runs = std::max(sub_transfer.local.runs(), sub_transfer.owner_runs());
  return runs >= kRunsWorthWaking && sub_transfer.nbytes() / runs < kRunWorthPinning;
}

Posted CopyLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  if (sub_transfer->action == Action::atomic) return {.old_word = apply_mapped_atomic(*sub_transfer)};
  if (may_copy) return {.copy_now = true};
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(sub_transfer->nbytes(), std::make_shared<Job>(sub_transfer));
  }
  const std::uint64_t chunks = (sub_transfer->nbytes() + kChunkBytes - 1) / kChunkBytes;
  const std::size_t workers = std::min<std::uint64_t>(chunks, tasks_.size());
  const std::size_t first = next_task_.fetch_add(workers, std::memory_order_relaxed);
  for (std::size_t other = 1; other < workers; ++other) tasks_[(first + other) % tasks_.size()]->wake();
  return {.task = tasks_[first % tasks_.size()], .spin = chunks <= 2 ? 300us : 0us};
}

os::Next CopyLink::copy_next_chunk() {
  std::shared_ptr<Job> job;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  {
    const std::scoped_lock lock(mutex_);
    while (!jobs_.empty() && jobs_.front()->sub_transfer->guard->closed()) jobs_.pop_front();
    if (jobs_.empty()) return {};
    job = jobs_.front();
    offset = job->taken;
    length = job->sub_transfer->local.fit(offset, kChunkBytes, kChunkRuns);
    job->taken += length;
    jobs_.charge_front(length, job->taken == job->sub_transfer->nbytes());
  }

  const SubTransfer& sub_transfer = *job->sub_transfer;
  try {
    const bool copied = copy(sub_transfer, offset, offset + length);
    if (copied && job->copied.fetch_add(length) + length == sub_transfer.nbytes()) {
      report_completed(sub_transfer, sub_transfer.nbytes());
    }
  } catch (const std::exception& error) {
    report_failed(sub_transfer, error);
  }
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() ? os::Next{} : os::Next::again();
}

}  // namespace crossdock
