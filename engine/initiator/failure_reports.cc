#include "engine/initiator/failure_reports.h"

#include "engine/endpoint/engine.h"
#include "engine/os/interrupt.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxReports = 256;

Error explained(const Error& error) {
  return {error.fault(), fmt::format("{}. Its handle was dropped, so close reports it", error.what())};
}

TicketId ticket_of(const TransferState& operation) {
  if (!operation.holdings.empty()) return operation.holdings.front()->ticket.credential.id;
  return operation.word ? operation.word->holding->ticket.credential.id : TicketId{};
}

bool has_moved_since(const TransferState& operation, Instant time) {
  return !operation.ending() && std::ranges::any_of(operation.sub_transfers, [&](const auto& sub_transfer) {
    return sub_transfer->unmoved > 0 && sub_transfer->link->last_progress(*sub_transfer) > time;
  });
}

}  // namespace

void FailureReports::add(TransferState& operation) {
  if (!operation.peer || operation.of_a_layer || !operation.error) return;
  const Fault fault = operation.error->fault();
  // The user asked for a cancellation, and a peer that has gone can't miss a notification.
  if (fault == Fault::cancelled || (fault == Fault::peer_lost && operation.kind == TransferState::Kind::notify)) return;

  if (!operation.report) {
    const bool of_the_peer = fault == Fault::peer_lost || fault == Fault::timeout || fault == Fault::no_route;
    const std::tuple cause(operation.peer->incarnation, fault, of_the_peer ? TicketId{} : ticket_of(operation));
    if (const auto known = reports_.find(cause); known != reports_.end() && !known->second->seen) {
      operation.report = known->second;
    } else {
      operation.report = std::make_shared<FailureReport>(*operation.error, operation.number);
      std::erase_if(reports_, [](const auto& entry) { return entry.second->seen.load(); });
      if (reports_.size() < kMaxReports) reports_.emplace(cause, operation.report);
    }
  }
  // The last handle lowers the count before it reads the flag, so one of us sees the other.
  operation.has_report = true;
  if (operation.handles == 0) operation.report->detached = true;
}

std::optional<Error> FailureReports::take() {
  std::shared_ptr<FailureReport> first;
  for (const auto& [cause, report] : std::exchange(reports_, {})) {
    if (!report->seen.exchange(true) && report->detached && (!first || report->number < first->number)) first = report;
  }
  return first ? std::optional(explained(first->error)) : std::nullopt;
}

std::vector<std::shared_ptr<TransferState>> finish_detached(Core& core,
                                                            std::vector<std::shared_ptr<TransferState>> operations,
                                                            CloseTimeout timeout) {
  std::erase_if(operations, [](const auto& operation) { return operation->handles > 0 || operation->of_a_layer; });
  const std::vector<Transfer> transfers(operations.begin(), operations.end());
  for (Instant began = Clock::now(); !wait_interruptibly(transfers, timeout.duration); began = Clock::now()) {
    const auto lock = core.lock();
    const auto moves = [&](const auto& operation) { return has_moved_since(*operation, began); };
    if (timeout.extends && std::ranges::any_of(operations, moves)) continue;
    const Error late(Fault::timeout, fmt::format("it had not ended after {}", in_seconds(timeout.duration)));
    for (const auto& operation : operations) core.transfers.fail(*operation, late);
    break;
  }
  return operations;
}

void throw_unseen_failure(const std::vector<std::shared_ptr<TransferState>>& operations) {
  std::optional<Error> first;
  for (const auto& operation : operations) {
    if (operation->has_report && !operation->report->seen.exchange(true) && !first) {
      first = explained(operation->report->error);
    }
  }
  if (first) throw Error(*first);
}

}  // namespace crossdock
