#include "engine/core/detached.h"

#include "engine/core/core.h"
#include "engine/core/interrupt.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxReports = 1024;

Error explained(const Error& error) {
  return {error.fault(), cat(error.what(), ". Its handle was dropped, so close reports it")};
}

bool has_moved_since(const Operation& operation, Instant time) {
  return !operation.ending() && std::ranges::any_of(operation.legs, [&](const auto& leg) {
    return leg->unmoved > 0 && leg->link->last_progress(*leg) > time;
  });
}

}  // namespace

void FailureReports::add(Operation& operation) {
  if (!operation.peer || operation.of_a_layer || !operation.error) return;
  const Fault fault = operation.error->fault();
  // The user asked for a cancellation, and a peer that has gone can't miss a notification.
  if (fault == Fault::cancelled || (fault == Fault::peer_lost && operation.kind == Operation::Kind::notify)) return;

  std::shared_ptr<FailureReport>& report = operation.peer->failure_report;
  if (!report || report->seen) {
    report = std::make_shared<FailureReport>(*operation.error);
    std::erase_if(reports_, [](const auto& earlier) { return earlier->seen.load(); });
    if (reports_.size() < kMaxReports) reports_.push_back(report);
  }
  operation.report = report;
  // The last handle lowers the count before it reads the flag, so one of us sees the other.
  operation.has_report = true;
  if (operation.handles == 0) report->detached = true;
}

std::optional<Error> FailureReports::take() {
  std::optional<Error> first;
  for (const auto& report : std::exchange(reports_, {})) {
    if (!report->seen.exchange(true) && report->detached && !first) first = explained(report->error);
  }
  return first;
}

std::optional<Error> finish_detached(Core& core, std::vector<std::shared_ptr<Operation>> operations,
                                     CloseTimeout timeout) {
  std::erase_if(operations, [](const auto& operation) { return operation->handles > 0 || operation->of_a_layer; });
  const std::vector<Transfer> transfers(operations.begin(), operations.end());
  for (Instant began = Clock::now(); !wait_interruptibly(transfers, timeout.duration); began = Clock::now()) {
    const auto lock = core.lock();
    const auto moves = [&](const auto& operation) { return has_moved_since(*operation, began); };
    if (timeout.extends && std::ranges::any_of(operations, moves)) continue;
    const Error late(Fault::timeout, cat("it had not ended after ", in_seconds(timeout.duration)));
    for (const auto& operation : operations) core.transfers.fail(*operation, late);
    break;
  }
  std::optional<Error> first;
  for (const auto& operation : operations) {
    if (operation->has_report && !operation->report->seen.exchange(true) && !first) {
      first = explained(operation->report->error);
    }
  }
  return first;
}

}  // namespace crossdock
