#include "engine/initiator/aliasing.h"

#include <algorithm>
#include <thread>

#include "engine/memory/overlap.h"
#include "engine/os/blocking_task.h"
#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// How many runs may be examined one by one: under the lock, by the posting thread, and at all.
constexpr std::uint64_t kRunsUnderLock = 512;
constexpr std::uint64_t kRunsForPoster = 1 << 16;
constexpr std::uint64_t kRunsAtMost = 1 << 26;
// A cancellation waits for one such piece of a local copy.
constexpr std::uint64_t kBounceStep = 16 << 20;

bool is_write(const PeerTransfer& transfer) { return transfer.kind == PeerTransfer::Kind::write; }

template <class Result>
Result within_limit(std::optional<Result> result) {
  if (result) return std::move(*result);
  throw Error(Fault::limit_exceeded,
              fmt::format("its blocks overlap or interleave in more than {} runs; split the transfer",
                          group_digits(kRunsAtMost)));
}

void copy_within_process(const Layout& from, const Layout& to, Place place) {
  if (!place.on_gpu()) return os::copy(from, to, false);
  std::unique_ptr<GpuWork> kernel;
  while (!kernel || !kernel->done()) {
    if (!kernel) kernel = gpu().copy(place.device, from, to, Gpu::kSmsForHostCopies);
    std::this_thread::sleep_for(20us);
  }
}

/// A buffer that stands in for the local side of a transfer.
struct BounceBuffer {
  Layout local;
  std::vector<Place> places;  ///< By tag. Holding the regions instead would keep a tensor past its transfer's end.
  std::shared_ptr<RegionState> region;

  void copy(ByteRange range, bool to_buffer, const AccessGuard::Ref& access) const {
    for (std::uint64_t at = range.offset, end = at + range.length; at < end && !access.guard_closed();) {
      const Pattern& pattern = *local.find(at);
      const std::uint64_t left = std::min(end, pattern.start + pattern.nbytes()) - at;
      const std::uint64_t length = fit_one_copy(local, at, std::min(left, kBounceStep));
      const Layout users = local.slice(at, length);
      const Layout ours(Pattern::run(region->address + at, length));
      copy_within_process(to_buffer ? users : ours, to_buffer ? ours : users, places[pattern.tag]);
      at += length;
    }
  }
};

// Runs `work` inside the transfer's guard with no lock held, and then runs the function that it returns under the lock.
template <class Work>
void run_unlocked(os::Executor& executor, const std::shared_ptr<PeerTransfer>& transfer, Work work) {
  os::BlockingTask::start(executor, [transfer, work = std::move(work)] {
    try {
      AccessGuard::Ref access = AccessGuard::enter({transfer, &transfer->guard});
      if (!access) return;
      const auto finish = work(access);
      access = {};
      const std::scoped_lock lock(transfer->peer->mutex());
      if (!transfer->ending()) finish();
    } catch (const std::exception& error) {
      transfer->abort(as_error(error));
    }
  });
}

// This is the last round of a read, whose bytes are in the bounce buffer.
void copy_out_of_bounce_buffer(PeerTransfer& transfer, const BounceBuffer& bounce) {
  transfer.rounds.local_work = true;
  transfer.waiting_since = kNever;
  const auto work = [&transfer, bounce](const AccessGuard::Ref& access) {
    bounce.copy({0, bounce.local.nbytes()}, false, access);
    for (const ByteRange range : within_limit(last_repeats(bounce.local, kRunsAtMost)))
      bounce.copy(range, false, access);
    return [&transfer] {
      transfer.rounds.local_work = false;
      transfer.driver.end_round(transfer);
    };
  };
  run_unlocked(transfer.peer->context().blocking_pool, transfer.shared_from_this(), work);
}

}  // namespace

bool may_repeat_target(const PeerTransfer& transfer) {
  const PeerTransfer::Request& request = transfer.request;
  if (!is_write(transfer)) return request.local.runs() > 1;
  if (request.remote.runs() > 1) return true;
  const Pattern& range = request.remote.patterns().front();
  const Layout& salted = request.remotes[range.tag]->salted->layout;
  return salted.runs() > 1 && Cursor(salted, range.base).left() < range.size;
}

bool may_overlap_itself(const PeerTransfer& transfer) {
  const PeerTransfer::Request& request = transfer.request;
  std::uint64_t low = ~std::uint64_t{0};
  std::uint64_t high = 0;
  for (const Pattern& pattern : request.local.patterns()) {
    low = std::min(low, pattern.low);
    high = std::max(high, pattern.high);
  }
  const std::uint64_t salt = request.regions.front()->table->address_salt();
  return std::ranges::any_of(request.remotes,
                             [&](const auto& remote) { return remote->salted->may_overlap(low + salt, high + salt); });
}

/// The bytes to move once all the others have arrived.
struct AliasCheck::Round {
  Layout local;
  Layout remote;
};

AliasCheck::AliasCheck(PeerTransfer& transfer)
    : transfer_(transfer.shared_from_this()),
      regions_(*transfer.request.regions.front()->table),
      local_(transfer.request.local),
      remote_(transfer.request.remote) {
  for (const auto& remote : transfer.request.remotes) salted_.push_back(remote->salted);
}

bool AliasCheck::add_remote_addresses(Layout& addresses, std::uint64_t max_runs) const {
  return std::ranges::all_of(remote_.patterns(), [&](const Pattern& pattern) {
    return addresses.append_selection(salted_[pattern.tag]->layout, pattern, max_runs);
  });
}

std::optional<AliasCheck::Round> AliasCheck::find_repeats(std::uint64_t max_runs) const {
  Layout remote;
  if (is_write(*transfer_) && !add_remote_addresses(remote, max_runs)) return {};
  const auto ranges = last_repeats(is_write(*transfer_) ? remote : local_, max_runs);
  if (!ranges) return {};
  Round round;
  for (const ByteRange range : *ranges) {
    round.local.append_slice(local_, range.offset, range.length);
    round.remote.append_slice(remote_, range.offset, range.length);
  }
  return round;
}

void AliasCheck::finish_search(Round round) const {
  if (transfer_->ending()) return;
  transfer_->rounds.local_work = false;
  if (round.remote.nbytes() > 0) {
    transfer_->rounds.next = [again = std::move(round)](PeerTransfer& transfer) {
      transfer.request.local = again.local;
      transfer.request.remote = again.remote;
      transfer.driver.resume(transfer);
    };
  }
  transfer_->driver.end_round(*transfer_);
}

void AliasCheck::search_on_worker() const {
  run_unlocked(transfer_->peer->context().workers, transfer_, [check = *this](const AccessGuard::Ref& /*access*/) {
    return [&check, round = within_limit(check.find_repeats(kRunsAtMost))] { check.finish_search(round); };
  });
}

void AliasCheck::resend_repeats_unlocked() const {
  std::optional<Round> round = find_repeats(kRunsForPoster);
  if (!round) return search_on_worker();
  const std::scoped_lock lock(transfer_->peer->mutex());
  finish_search(std::move(*round));
}

void AliasCheck::resend_repeats() const {
  std::optional<Round> round = find_repeats(kRunsUnderLock);
  round ? finish_search(std::move(*round)) : search_on_worker();
}

// A side that repeats its own bytes counts as an overlap too, which costs only a needless copy.
std::optional<bool> AliasCheck::overlap(std::uint64_t max_runs) const {
  Layout both;
  if (!add_remote_addresses(both, max_runs)) return {};
  for (Pattern pattern : local_.patterns()) {
    pattern.shift(regions_.address_salt());
    both.append(std::move(pattern));
  }
  const auto ranges = last_repeats(both, max_runs);
  return ranges ? std::optional(!ranges->empty()) : std::nullopt;
}

bool AliasCheck::separate() const {
  if (!overlap(kRunsUnderLock).value_or(true)) return true;
  insert_bounce_buffer();
  return false;
}

void AliasCheck::insert_bounce_buffer() const {
  PeerTransfer& transfer = *transfer_;
  transfer.waiting_since = kNever;
  std::vector<Place> places;
  for (const auto& region : transfer.request.regions) places.push_back(region->place);

  const auto work = [check = *this, places, &transfer](const AccessGuard::Ref& access) {
    BounceBuffer bounce{check.local_, places};
    if (check.overlap(kRunsAtMost).value_or(true)) {
      const bool on_gpu = std::ranges::any_of(places, &Place::on_gpu);
      bounce.region = check.regions_.allocate(transfer.nbytes(), {on_gpu ? MemoryKind::pinned : MemoryKind::host});
      if (is_write(transfer)) bounce.copy({0, transfer.nbytes()}, true, access);
    }
    return [&transfer, bounce] {
      if (bounce.region) {
        PeerTransfer::Request& request = transfer.request;
        const auto tag = static_cast<std::uint32_t>(request.regions.size());
        request.regions.push_back(bounce.region);
        request.local = Layout(Pattern::run(bounce.region->address, transfer.nbytes(), tag));
        if (!is_write(transfer)) {
          transfer.rounds.next = [bounce](PeerTransfer& read) { copy_out_of_bounce_buffer(read, bounce); };
        }
      }
      transfer.driver.resume(transfer);
    };
  };
  run_unlocked(transfer.peer->context().blocking_pool, transfer_, work);
}

}  // namespace crossdock
