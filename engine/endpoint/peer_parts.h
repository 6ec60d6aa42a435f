#pragma once

#include <memory>

#include "engine/channel/channel_table.h"
#include "engine/initiator/send_state.h"
#include "engine/owner/served_state.h"

namespace crossdock {

/// All that an endpoint knows of one peer, under that peer's lock. This class only connects the parts: it passes each
/// event of the pairing to the owner's part, the initiator's and the channels', as they need it.
class PeerParts final : public PeerState, private PairingEvents {
 public:
  /// What the peers of one endpoint share.
  struct Contexts {
    std::shared_ptr<void> endpoint;  ///< Owns the rest.
    PairingContext& pairing;
    OwnerContext owner;
    InitiatorContext& initiator;
    const ChannelTable& channels;
  };

  PeerParts(const Contexts& contexts, Incarnation incarnation, std::string name, std::string address);

  /// Every PeerState is one of these.
  static PeerParts& of(PeerState& peer) { return static_cast<PeerParts&>(peer); }

  Pairing& pairing() { return pairing_; }
  ServedState& served() { return served_; }
  SendState& send() { return send_; }
  TargetEnds& target_ends() { return target_ends_; }
  InitiatorContext& initiator() const { return initiator_; }
  const ChannelTable& channels() const { return channels_; }

  // These two take the peer's lock.
  void add_stats(Stats& stats);
  /// Drops every connection, link and route, after the endpoint's threads have stopped.
  void shut_down();

 private:
  void on_call(const IncomingCall& call, Reader& in) override;
  void on_data_connection(const ConnectionHello& hello, FramedStream socket,
                          std::span<const os::Fd> descriptors) override;
  void on_buffer_freed(BufferId buffer) override { send_.routes().forget(buffer); }
  std::vector<Credential> tickets_to_show(std::size_t most) override { return send_.tickets().to_show(most); }
  void on_tickets_refused(std::span<const Credential> tickets, const Error& error) override;
  void on_session_lost() override;
  void on_peer_lost(const Error& error) override;
  void on_peer_dead() override { served_.on_peer_dead(); }
  bool on_tick(const Tick& tick) override;

  const std::shared_ptr<void> endpoint_;  ///< First, so that it outlives the parts.
  InitiatorContext& initiator_;
  const ExportTable& exports_;
  const ChannelTable& channels_;
  Pairing pairing_;
  ServedState served_;
  SendState send_;
  TargetEnds target_ends_;
};

}  // namespace crossdock
