#include "engine/initiator/failover.h"

#include <algorithm>
#include <utility>

namespace crossdock {

PeerLink& Failover::link(LinkFactory& factory) {
  const auto known = links_.find(&factory);
  return *(known != links_.end() ? known : links_.emplace(&factory, factory.make_link(*this)).first)->second;
}

void Failover::progress_links(Instant now) {
  for (const auto& [factory, link] : links_) link->progress(now);
}

bool Failover::has_stray_writes() const {
  return std::ranges::any_of(links_, [](const auto& entry) { return entry.second->has_stray_writes(); });
}

PeerStatus Failover::status() const {
  return {.info = pairing_.info() ? &*pairing_.info() : nullptr,
          .connected = pairing_.session() != nullptr,
          .key = pairing_.their_key(),
          .epoch = epoch_,
          .last_reply = pairing_.client().last_progress()};
}

void Failover::completed(const SubTransfer& sub_transfer, std::uint64_t bytes, std::uint64_t old_word) {
  PeerTransfer& transfer = PeerTransfer::of(sub_transfer);
  if (transfer.ending()) return;
  if (transfer.is_atomic()) transfer.set_value(old_word);
  transfer.unreported -= bytes;
  sub_transfer.unreported -= bytes;
  driver_.end_round(transfer);
}

void Failover::failed(const SubTransfer& sub_transfer, const Error& error) {
  driver_.fail(PeerTransfer::of(sub_transfer), error);
}

void Failover::reroute(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t length,
                       Instant last_progress) {
  PeerTransfer& transfer = PeerTransfer::of(sub_transfer);
  if (transfer.ending()) return;
  transfer.waiting_since = std::max(transfer.waiting_since, last_progress);
  transfer.request.local.append_slice(sub_transfer.local, offset, length);
  transfer.request.remote.append_slice(sub_transfer.remote, offset, length);
  transfer.unreported -= length;
  sub_transfer.unreported -= length;
  sub_transfer.rerouted += length;
  transfer.clear_paths();
  for (const auto& used : transfer.sub_transfers) {
    if (used->rerouted < used->nbytes()) transfer.add_path({used->link->transport(), used->link->path()});
  }
  driver_.suspend(transfer);
  driver_.resume_suspended();
}

void Failover::exclude_backend(const SubTransfer& sub_transfer, const std::string& why) {
  PeerTransfer& transfer = PeerTransfer::of(sub_transfer);
  transfer.excluded |= pairing_.endpoint().backends().only(sub_transfer.link->transport());
  transfer.why_excluded = why;
}

std::shared_ptr<RpcCall> Failover::call(CallKind kind, std::string body, RpcCallback callback) {
  return pairing_.client().call(kind, std::move(body), std::move(callback));
}

void Failover::interrupt_links(bool always_fence) {
  std::vector<std::string_view> were_in_flight;
  for (const auto& [factory, link] : links_) {
    if (link->interrupt()) were_in_flight.push_back(link->transport());
  }
  if (always_fence || !were_in_flight.empty()) owe_fence();
  if (were_in_flight.empty()) return;
  counters_.count_failover(were_in_flight);
  stale_epoch_ = std::exchange(epoch_, pairing_.endpoint().next_number());
  driver_.resume_suspended();
}

void Failover::resume_links() {
  for (const auto& [factory, link] : links_) link->resume();
}

void Failover::resume_links_soon() {
  peer().defer([this] { resume_links(); });
}

bool Failover::fenced() {
  if (fences_done_ == fences_owed_) return true;
  if (std::exchange(fencing_, true)) return false;
  call(CallKind::fence, Writer().put(stale_epoch_).take(), [this, owed = fences_owed_](const RpcReply& reply) {
    fencing_ = false;
    if (!reply.error) fences_done_ = owed;
    driver_.resume_suspended();
    resume_links_soon();
  });
  return false;
}

void Failover::link_changed() {
  down_ = 0;
  for (const auto& [factory, link] : links_) {
    if (link->outage()) down_ |= pairing_.endpoint().backends().only(link->transport());
  }
  driver_.resume_suspended();
}

void Failover::on_session_lost() {
  if (std::ranges::none_of(links_, [](const auto& entry) { return entry.second->ends_with_session(); })) return;
  interrupt_links(false);
  resume_links_soon();
}

}  // namespace crossdock
