#include "engine/initiator/failure_reports.h"

#include <utility>

#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxReports = 256;

void throw_if_any(const std::shared_ptr<FailureReport>& report) {
  if (!report) return;
  throw Error(report->error.fault(),
              fmt::format("{}. Its handle was dropped, so close reports it", report->error.what()));
}

TicketId ticket_of(const PeerTransfer::Request& request) {
  if (!request.remotes.empty()) return request.remotes.front()->ticket.credential.id;
  return request.atomic ? request.atomic->remote->ticket.credential.id : TicketId{};
}

}  // namespace

// The user asked for a cancellation, and a peer that has gone can't miss a notification.
bool FailureReports::is_raised(const PeerTransfer& transfer, Fault fault) {
  if (transfer.reserved || fault == Fault::cancelled) return false;
  return fault != Fault::peer_lost || transfer.kind != PeerTransfer::Kind::notify;
}

void FailureReports::add(PeerTransfer& transfer) {
  const Fault fault = transfer.error().value().fault();
  if (transfer.report() || !is_raised(transfer, fault)) return;
  const bool of_the_peer = fault == Fault::peer_lost || fault == Fault::timeout || fault == Fault::no_route;
  const std::tuple cause(transfer.peer->incarnation(), fault, of_the_peer ? TicketId{} : ticket_of(transfer.request));

  const std::scoped_lock lock(mutex_);
  if (const auto known = reports_.find(cause); known != reports_.end() && !known->second->seen) {
    return transfer.set_report(known->second);
  }
  const auto report = std::make_shared<FailureReport>(*transfer.error(), transfer.posted);
  std::erase_if(reports_, [](const auto& entry) { return entry.second->seen.load(); });
  if (reports_.size() < kMaxReports) reports_.emplace(cause, report);
  transfer.set_report(report);
}

void FailureReports::throw_unseen() {
  std::shared_ptr<FailureReport> first;
  const std::scoped_lock lock(mutex_);
  for (const auto& [cause, report] : std::exchange(reports_, {})) {
    const bool unseen = !report->seen.exchange(true) && report->detached;
    if (unseen && (!first || report->first_posted < first->first_posted)) first = report;
  }
  throw_if_any(first);
}

void FailureReports::throw_unseen(const PeerTransfers& transfers) {
  std::shared_ptr<FailureReport> first;
  for (const auto& transfer : transfers) {
    const std::shared_ptr<FailureReport> report = transfer->report();
    if (report && !report->seen.exchange(true) && !first) first = report;
  }
  throw_if_any(first);
}

}  // namespace crossdock
