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

void copy_mapped(const Leg& leg, const Visit& visit) {
  os::copy(visit.source(), visit.target(), leg.nbytes() >= kStreamingBytes);
}

void copy_across_processes(const Leg& leg, const Visit& visit) {
  const auto call = leg.action == Action::write ? process_vm_writev : process_vm_readv;
  std::array<iovec, IOV_MAX> here;
  std::array<iovec, IOV_MAX> there;
  for (std::uint64_t done = 0; done < visit.nbytes();) {
    const std::size_t local_runs = os::list_runs(Cursor(visit.local(), done), here);
    const std::size_t remote_runs = os::list_runs(Cursor(visit.remote(), done), there);
    // It stops at the end of the shorter list.
    const ssize_t moved = call(visit.owner_pid(), here.data(), local_runs, there.data(), remote_runs, 0);
    if (moved <= 0) {
      const int number = moved < 0 ? errno : EFAULT;
      visit.confirm();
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

std::optional<std::uint64_t> CopyLink::carry(const Leg& leg, std::uint64_t offset, std::uint64_t end) const {
  std::uint64_t old_word = 0;
  while (offset < end) {
    const Visit visit(leg, offset, end - offset);
    if (!visit) return {};
    if (leg.action == Action::atomic) {
      old_word = apply_on_host(leg.atomic, Cursor(visit.remote()).address());
    } else {
      copy_(leg, visit);
    }
    visit.confirm();
    offset += visit.nbytes();
  }
  return old_word;
}

bool CopyLink::declines(const Leg& leg) const {
  if (mapped_) return false;
  const std::uint64_t runs = std::max(leg.local.runs(), leg.owner_runs());
  return runs >= kManyRuns && leg.nbytes() / runs < kRunWorthPinning;
}

Posted CopyLink::post(const std::shared_ptr<const Leg>& leg, bool may_copy) {
  if (leg->action == Action::atomic) return {.result = carry(*leg, 0, leg->nbytes())};
  if (may_copy) return {.copy_now = true};
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(leg->nbytes(), std::make_shared<Job>(leg));
  }
  const std::uint64_t chunks = (leg->nbytes() + kChunkBytes - 1) / kChunkBytes;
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
    while (!jobs_.empty() && jobs_.front()->leg->gate->closed()) jobs_.pop_front();
    if (jobs_.empty()) return {};
    job = jobs_.front();
    offset = job->claimed;
    length = job->leg->local.fit(offset, kChunkBytes, kChunkRuns);
    job->claimed += length;
    jobs_.end_turn(length, job->claimed == job->leg->nbytes());
  }
  const Leg& leg = *job->leg;
  try {
    const bool copied = carry(leg, offset, offset + length).has_value();
    if (copied && job->copied.fetch_add(length) + length == leg.nbytes()) leg.report_moved(leg.nbytes());
  } catch (const std::exception& error) {
    leg.report_failure(error);
  }
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() ? os::Next{} : os::Next::again();
}

void CopyLink::clear() {
  const std::scoped_lock lock(mutex_);
  jobs_.take_all();
}

}  // namespace crossdock
