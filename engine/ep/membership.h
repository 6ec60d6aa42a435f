#pragma once

// Sets up the memory that a rank shares with its peers: allocates its own, finds the nodes, and maps or opens the
// peers'.

#include <memory>
#include <optional>
#include <vector>

#include "engine/ep/buffer_layout.h"
#include "engine/ep/host/polling.h"
#include "engine/ep/pool.h"
#include "engine/ep/protocol/rank_state.h"
#include "engine/ep/relay_channels.h"

namespace crossdock::ep {

/// A membership lasts from joining a group until leaving it. Each rejoin makes a new one, with new memory, so that a
/// rank which was masked but still runs can reach only memory that nobody uses.
struct Membership {
  struct PeerMemory {
    std::optional<Remote> mailbox;  ///< It is set unless the peer is absent.
    // These two are set if messages pass between the peer and this rank.
    std::optional<Remote> relay;
    std::optional<Channel::TargetId> target;
    // These are set if the peer is near. Its relay is mapped only if this rank reads tokens there.
    std::optional<Loan> flags_loan;
    std::optional<Loan> arena_loan;
    std::optional<Loan> relay_loan;
  };

  /// What a group that masks failures keeps when only some of its ranks rejoin.
  struct Survivors {
    std::vector<bool> absent;  ///< These ranks take no part in the set-up, and start masked.
    std::vector<int> nodes;    ///< Each rank's node stays the same, so that captured graphs stay valid.
  };

  /// Collective. It makes the endpoint too if there is none yet, so that all ranks learn if that fails.
  Membership(std::optional<Endpoint>& endpoint, const GroupOptions& options, const AllGather& all_gather,
             const Poll& poll, std::optional<Survivors> survivors);

  /// The state from which the stages start at step 0.
  std::unique_ptr<RankState> initial_state() const;
  const PeerMemory& peer(int rank) const { return peers[static_cast<std::size_t>(rank)]; }
  ProxyMailbox& own_mailbox() const { return *static_cast<ProxyMailbox*>(mailbox->memory().data); }
  /// The queue as the proxy sees it. Its producers' words are in the RankState.
  device::CommandQueue command_queue() const {
    return {.words = own_mailbox().commands, .taken = &own_mailbox().channel.taken, .capacity = kQueuedCommands};
  }

  std::optional<BufferLayout> layout;
  int ranks_on_this_gpu = 0;
  std::optional<Region> flags;
  std::optional<Region> mailbox;
  std::optional<Region> arena;
  std::optional<Region> relay;
  std::vector<std::string> tickets;  ///< Those that this rank has exported.
  std::shared_ptr<Pool> pool;
  std::vector<PeerMemory> peers;            ///< Indexed by rank, this one included.
  std::unique_ptr<RelayChannels> channels;  ///< It is set if `relay` is.

 private:
  std::string export_region(Endpoint& endpoint, const Region& region);
  /// Allocates the flags and the mailbox, and returns this rank's introduction to its peers.
  std::string introduce(Endpoint& endpoint, const GroupOptions& options);
  /// Tries to map each peer's flags, and finds the nodes from which of them the ranks can map. It keeps the flags'
  /// tickets in `flags_tickets`.
  Topology find_nodes(Endpoint& endpoint, const GroupOptions& options, const std::vector<std::string>& introductions,
                      std::vector<std::string>& flags_tickets, const AllGather& all_gather, const Poll& poll);
  /// Whether every rank can write from its GPU to those of its gateways, with no copy through the host.
  bool can_relay_on_gpus(Endpoint& endpoint, const Topology& topology, const GroupOptions& options,
                         const std::vector<std::string>& flags_tickets, const AllGather& all_gather, const Poll& poll);
  void share_buffers(Endpoint& endpoint, const GroupOptions& options, const AllGather& all_gather, const Poll& poll);
  void map_buffers(Endpoint& endpoint, int rank, std::string_view their_arena, std::string_view their_relay,
                   const Poll& poll);
  /// Returns whether a NIC carries this rank's messages to the other.
  bool connect_relay(Endpoint& endpoint, int rank, std::string_view their_relay, const Poll& poll);
  bool is_absent(int rank) const { return survivors_ && survivors_->absent[static_cast<std::size_t>(rank)]; }
  PeerView view_of(int rank) const;
  FarView far_view_of(int rank) const;
  void describe_channel(device::protocol::State& channel) const;
  /// The local address of one of a rank's regions: `own` if the rank is this one, and otherwise that loan.
  char* address_in(int rank, const std::optional<Region>& own, std::optional<Loan> PeerMemory::* theirs) const;

  std::optional<Survivors> survivors_;
};

}  // namespace crossdock::ep
