#pragma once

#include <map>
#include <memory>

#include "engine/control/pairing.h"
#include "engine/initiator/counters.h"
#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// The links that keep connections to one peer, and what follows when a connection fails. Used under the peer's lock.
///
/// After a cut, every link gives its connections up, and the owner is asked to close all connections of that epoch: a
/// fence. What was in flight is sent again only once the owner has replied. If a link stays down, its bytes come back
/// through `reroute`, and are routed round its backend.
///
/// A failed write must never land on top of a later one. So while any message that changes the peer's memory is
/// unaccounted for, new writes and atomics wait, whatever their route.
class Failover final : public LinkHost {
 public:
  using Links = std::map<const LinkFactory*, std::unique_ptr<PeerLink>>;

  Failover(Pairing& pairing, TransferDriver& driver, CounterShard& counters)
      : pairing_(pairing), driver_(driver), counters_(counters), epoch_(pairing.endpoint().next_number()) {}

  /// The peer's link from that factory, which is made at first need.
  PeerLink& link(LinkFactory& factory);
  const Links& links() const { return links_; }
  /// The backends that have a link which is down.
  BackendSet down() const { return down_; }
  void progress_links(Instant now);

  /// Something was sent whose reply will not be awaited, so it may be applied at any time until the next fence.
  void owe_fence() { ++fences_owed_; }
  /// A channel's target has ended here with writes on their way, which may land until the owner has closed its end.
  void add_stray_target() { ++stray_targets_; }
  void remove_stray_target() {
    --stray_targets_;
    driver_.resume_suspended();
  }
  bool has_stray_writes() const;
  /// Whether a write may start: no fence is owed, and no slice of a failed write is still on its way.
  bool writes_settled() const { return fences_done_ == fences_owed_ && stray_targets_ == 0 && !has_stray_writes(); }

  /// The owner closes some connections with the session, so their bytes must be routed anew.
  void on_session_lost();
  /// Destroys the links, after the endpoint's threads have stopped.
  void clear() { links_.clear(); }

  PeerState& peer() const override { return pairing_.peer(); }
  PeerStatus status() const override;
  void completed(const SubTransfer& sub_transfer, std::uint64_t bytes, std::uint64_t old_word) override;
  void failed(const SubTransfer& sub_transfer, const Error& error) override;
  void reroute(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t length,
               Instant last_progress) override;
  void exclude_backend(const SubTransfer& sub_transfer, const std::string& why) override;
  void count_compression(std::string_view transport, std::uint64_t bytes, std::uint64_t saved_bytes) override {
    counters_.count_compression(transport, bytes, saved_bytes);
  }
  std::shared_ptr<RpcCall> call(CallKind kind, std::string body, RpcCallback callback) override;
  TicketProof prove(const Credential& ticket) override { return pairing_.prove(ticket); }
  void abandon(RpcCall& call) override { pairing_.client().abandon(call); }
  void interrupt_links(bool always_fence) override;
  void resume_links() override;
  /// If a fence is owed, this asks the peer for it. Links and suspended transfers are resumed at the reply.
  bool fenced() override;
  void link_changed() override;

 private:
  void resume_links_soon();

  Pairing& pairing_;
  TransferDriver& driver_;
  CounterShard& counters_;
  Links links_;
  BackendSet down_ = 0;

  std::uint64_t epoch_;            ///< Of the connections that are made now.
  std::uint64_t stale_epoch_ = 0;  ///< The connections up to this epoch have been given up.
  std::uint64_t fences_owed_ = 0;  ///< Counts the reasons to fence,
  std::uint64_t fences_done_ = 0;  ///< and those of them that the peer has confirmed.
  bool fencing_ = false;
  std::size_t stray_targets_ = 0;
};

}  // namespace crossdock
