#include "engine/initiator/aliasing.h"

#include <unistd.h>

#include <thread>

#include "engine/endpoint/engine.h"
#include "engine/memory/overlap.h"
#include "engine/os/blocking_task.h"
#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

// How many runs may be examined one by one: under the lock, by the posting thread, and at all.
constexpr std::uint64_t kRunsUnderLock = 512;
constexpr std::uint64_t kRunsForPoster = 1 << 16;
constexpr std::uint64_t kRunsAtMost = 1 << 26;
// A cancellation waits for one such piece of a local copy.
constexpr std::uint64_t kStagingStep = 16 << 20;

bool is_write(const TransferState& operation) { return operation.kind == TransferState::Kind::write; }

template <class Answer>
Answer within_limit(std::optional<Answer> answer) {
  if (answer) return std::move(*answer);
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
struct Bounce {
  Layout local;
  std::vector<Place> places;  ///< By tag. It holds no region, which would keep a tensor past its transfer's end.
  std::shared_ptr<RegionState> buffer;

  void copy(ByteRange range, bool to_buffer, const AccessGuard::Ref& pass) const {
    for (std::uint64_t at = range.offset, end = at + range.length; at < end && !pass.recalled();) {
      const Pattern& pattern = *local.find(at);
      const std::uint64_t left = std::min(end, pattern.start + pattern.nbytes()) - at;
      const std::uint64_t length = fit_one_copy(local, at, std::min(left, kStagingStep));
      const Layout users = local.slice(at, length);
      const Layout ours(Pattern::run(buffer->address + at, length));
      copy_within_process(to_buffer ? users : ours, to_buffer ? ours : users, places[pattern.tag]);
      at += length;
    }
  }
};

// Runs `work` without the lock and inside the transfer's guard, and then what it returns under the lock.
template <class WorkRequest>
void work_aside(os::Executor& executor, const std::shared_ptr<TransferState>& operation, WorkRequest work) {
  os::BlockingTask::start(executor, [operation, work = std::move(work)] {
    Core& core = *operation->core;
    try {
      AccessGuard::Ref pass = AccessGuard::enter({operation, &operation->guard});
      if (!pass) return;
      const auto finish = work(pass);
      pass = {};
      const std::scoped_lock lock(core.mutex);
      if (!operation->ending()) finish();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(core.mutex);
      core.transfers.fail(*operation, as_error(error));
    }
  });
}

// The last round of a read: its bytes are in the buffer.
void empty_bounce(TransferState& operation, const Bounce& bounce) {
  operation.local_work = true;
  operation.since = kNever;
  work_aside(operation.core->blocking_pool, operation.shared_from_this(),
             [&operation, bounce](const AccessGuard::Ref& pass) {
               bounce.copy({0, bounce.local.nbytes()}, false, pass);
               for (const ByteRange range : within_limit(last_repeats(bounce.local, kRunsAtMost)))
                 bounce.copy(range, false, pass);
               return [&operation] {
                 operation.local_work = false;
                 operation.core->transfers.end_round(operation);
               };
             });
}

}  // namespace

std::uint64_t address_salt() {
  static const auto seed = os::random<std::uint64_t>();
  // A forked child has its parent's seed, and the same addresses for other memory.
  const std::uint64_t mixed = (seed + static_cast<std::uint64_t>(getpid())) * 0x9e3779b97f4a7c15;
  return mixed >> 16 << 12;
}

Placement::Placement(const Grant& grant) {
  for (Pattern pattern : grant.layout.patterns()) {
    pattern.shift(grant.buffers[pattern.tag].salted_origin);
    pattern.tag = 0;
    low = std::min(low, pattern.low);
    high = std::max(high, pattern.high);
    layout.append(std::move(pattern));
  }
}

bool may_repeat_target(const TransferState& operation) {
  if (!is_write(operation)) return operation.local.runs() > 1;
  if (operation.remote.runs() > 1) return true;
  const Pattern& range = operation.remote.patterns().front();
  const Layout& placed = operation.holdings[range.tag]->placement->layout;
  return placed.runs() > 1 && Cursor(placed, range.base).left() < range.size;
}

bool may_overlap_itself(const TransferState& operation) {
  std::uint64_t low = ~std::uint64_t{0};
  std::uint64_t high = 0;
  for (const Pattern& pattern : operation.local.patterns()) {
    low = std::min(low, pattern.low);
    high = std::max(high, pattern.high);
  }
  const std::uint64_t salt = operation.core->salt;
  return std::ranges::any_of(operation.holdings, [&](const auto& holding) {
    return holding->placement->low < high + salt && low + salt < holding->placement->high;
  });
}

/// The bytes to move once all the others have arrived.
struct AliasCheck::Round {
  Layout local;
  Layout remote;
};

AliasCheck::AliasCheck(TransferState& operation)
    : operation_(operation.shared_from_this()), local_(operation.local), remote_(operation.remote) {
  for (const auto& holding : operation.holdings) placements_.push_back(holding->placement);
}

bool AliasCheck::add_remote_addresses(Layout& addresses, std::uint64_t max_runs) const {
  return std::ranges::all_of(remote_.patterns(), [&](const Pattern& pattern) {
    return addresses.append_selection(placements_[pattern.tag]->layout, pattern, max_runs);
  });
}

std::optional<AliasCheck::Round> AliasCheck::find_repeats(std::uint64_t max_runs) const {
  Layout remote;
  if (is_write(*operation_) && !add_remote_addresses(remote, max_runs)) return {};
  const auto ranges = last_repeats(is_write(*operation_) ? remote : local_, max_runs);
  if (!ranges) return {};
  Round round;
  for (const ByteRange range : *ranges) {
    round.local.append_slice(local_, range.offset, range.length);
    round.remote.append_slice(remote_, range.offset, range.length);
  }
  return round;
}

void AliasCheck::finish_search(Round round) const {
  if (operation_->ending()) return;
  operation_->local_work = false;
  if (round.remote.nbytes() > 0) {
    operation_->next_round = [again = std::move(round)](TransferState& operation) {
      operation.local = again.local;
      operation.remote = again.remote;
      operation.core->transfers.resume(operation);
    };
  }
  operation_->core->transfers.end_round(*operation_);
}

void AliasCheck::search_on_worker() const {
  work_aside(operation_->core->workers, operation_, [check = *this](const AccessGuard::Ref& /*pass*/) {
    return [&check, round = within_limit(check.find_repeats(kRunsAtMost))] { check.finish_search(round); };
  });
}

void AliasCheck::resend_repeats_unlocked() const {
  std::optional<Round> round = find_repeats(kRunsForPoster);
  if (!round) return search_on_worker();
  const std::scoped_lock lock(operation_->core->mutex);
  finish_search(std::move(*round));
}

void AliasCheck::resend_repeats() const {
  std::optional<Round> round = find_repeats(kRunsUnderLock);
  round ? finish_search(std::move(*round)) : search_on_worker();
}

// A side that repeats its own bytes counts too, which costs only a needless copy.
std::optional<bool> AliasCheck::overlap(std::uint64_t max_runs) const {
  Layout both;
  if (!add_remote_addresses(both, max_runs)) return {};
  for (Pattern pattern : local_.patterns()) {
    pattern.shift(operation_->core->salt);
    both.append(std::move(pattern));
  }
  const auto ranges = last_repeats(both, max_runs);
  return ranges ? std::optional(!ranges->empty()) : std::nullopt;
}

bool AliasCheck::separate() const {
  if (!overlap(kRunsUnderLock).value_or(true)) return true;
  stage();
  return false;
}

void AliasCheck::stage() const {
  TransferState& operation = *operation_;
  operation.since = kNever;
  std::vector<Place> places;
  for (const auto& region : operation.regions) places.push_back(region->place);
  const auto work = [check = *this, places, &operation](const AccessGuard::Ref& pass) {
    Bounce bounce{check.local_, places};
    if (check.overlap(kRunsAtMost).value_or(true)) {
      const bool on_gpu = std::ranges::any_of(places, &Place::on_gpu);
      bounce.buffer = operation.core->regions.make(operation.nbytes, {on_gpu ? MemoryKind::pinned : MemoryKind::host});
      if (is_write(operation)) bounce.copy({0, operation.nbytes}, true, pass);
    }
    return [&operation, bounce] {
      if (bounce.buffer) {
        const auto tag = static_cast<std::uint32_t>(operation.regions.size());
        operation.regions.push_back(bounce.buffer);
        operation.local = Layout(Pattern::run(bounce.buffer->address, operation.nbytes, tag));
        if (!is_write(operation)) operation.next_round = [bounce](TransferState& read) { empty_bounce(read, bounce); };
      }
      operation.core->transfers.resume(operation);
    };
  };
  work_aside(operation.core->blocking_pool, operation_, work);
}

}  // namespace crossdock
