#include "backends/shm/copy_link.h"

#include <sys/uio.h>

#include <array>
#include <climits>

#include "engine/os/copy.h"
#include "engine/os/cursor.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kChunkBytes = 1 << 20;
constexpr std::uint64_t kChunkRuns = 1 << 14;
// More than this would only push the application's own data out of the cache.
constexpr std::uint64_t kStreamingBytes = 4 << 20;
// A cross-memory call starts cold on each run, and pins the owner's pages anew. Below this size, two copies through the
// ring cost less,
constexpr std::uint64_t kRunWorthPinning = 2048;
// once there are enough runs to pay for waking the owner.
constexpr std::uint64_t kManyRuns = 256;

}  // namespace

void copy_mapped(const SubTransfer& sub_transfer, const CopyScope& scope) {
  os::copy(scope.source(), scope.target(), sub_transfer.nbytes() >= kStreamingBytes);
}

void copy_across_processes(const SubTransfer& sub_transfer, const CopyScope& scope) {
  const auto call = sub_transfer.action == Action::write ? process_vm_writev : process_vm_readv;
  std::array<iovec, IOV_MAX> here;
  std::array<iovec, IOV_MAX> there;
  for (std::uint64_t done = 0; done < scope.nbytes();) {
    const std::size_t local_runs = os::list_runs(Cursor(scope.local(), done), here);
    const std::size_t remote_runs = os::list_runs(Cursor(scope.remote(), done), there);
    // It stops at the end of the shorter list.
    const ssize_t moved = call(scope.owner_pid(), here.data(), local_runs, there.data(), remote_runs, 0);
    if (moved <= 0) {
      const int number = moved < 0 ? errno : EFAULT;
      scope.confirm();
      if (number == ESRCH) throw owner_gone();
      throw os::SystemError("copy the peer's memory", number);
    }
    done += static_cast<std::uint64_t>(moved);
  }
}

CopyLink::CopyLink(const BackendContext& context, std::string_view path, Copy copy, bool mapped)
    : Link("shm", path), copy_(copy), mapped_(mapped) {
  while (seats_.size() < context.settings.threads) {
    seats_.push_back(std::make_shared<os::FunctionTask>(context.workers, [this] { return take_turn(); }));
  }
}

std::optional<std::uint64_t> CopyLink::carry(const SubTransfer& sub_transfer, std::uint64_t offset,
                                             std::uint64_t end) const {
  std::uint64_t old_word = 0;
  while (offset < end) {
    const CopyScope scope(sub_transfer, offset, end - offset);
    if (!scope) return {};
    if (sub_transfer.action == Action::atomic) {
      old_word = apply_on_host(sub_transfer.atomic, Cursor(scope.remote()).address());
    } else {
      copy_(sub_transfer, scope);
    }
    scope.confirm();
    offset += scope.nbytes();
  }
  return old_word;
}

bool CopyLink::declines(const SubTransfer& sub_transfer) const {
  if (mapped_) return false;
  const std::uint64_t runs = std::max(sub_transfer.local.runs(), sub_transfer.owner_runs());
  return runs >= kManyRuns && sub_transfer.nbytes() / runs < kRunWorthPinning;
}

Posted CopyLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  if (sub_transfer->action == Action::atomic) return {.result = carry(*sub_transfer, 0, sub_transfer->nbytes())};
  if (may_copy) return {.copy_now = true};
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(sub_transfer->nbytes(), std::make_shared<Job>(sub_transfer));
  }
  const std::uint64_t chunks = (sub_transfer->nbytes() + kChunkBytes - 1) / kChunkBytes;
  const auto next_seat = [this] { return seats_[next_seat_++ % seats_.size()]; };
  for (std::uint64_t more = std::min<std::uint64_t>(chunks, seats_.size()) - 1; more > 0; --more) next_seat()->wake();
  return {.task = next_seat(), .spin = chunks <= 2 ? 300us : 0us};
}

os::Next CopyLink::take_turn() {
  std::shared_ptr<Job> job;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  {
    const std::scoped_lock lock(mutex_);
    while (!jobs_.empty() && jobs_.front()->sub_transfer->guard->closed()) jobs_.pop_front();
    if (jobs_.empty()) return {};
    job = jobs_.front();
    offset = job->claimed;
    length = job->sub_transfer->local.fit(offset, kChunkBytes, kChunkRuns);
    job->claimed += length;
    jobs_.end_turn(length, job->claimed == job->sub_transfer->nbytes());
  }
  const SubTransfer& sub_transfer = *job->sub_transfer;
  try {
    const bool copied = carry(sub_transfer, offset, offset + length).has_value();
    if (copied && job->copied.fetch_add(length) + length == sub_transfer.nbytes())
      sub_transfer.report_moved(sub_transfer.nbytes());
  } catch (const std::exception& error) {
    sub_transfer.report_failure(error);
  }
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() ? os::Next{} : os::Next::again();
}

void CopyLink::clear() {
  const std::scoped_lock lock(mutex_);
  jobs_.take_all();
}

}  // namespace crossdock
