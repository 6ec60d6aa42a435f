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

namespace crossdock::ep {

/// A membership lasts from joining a group until leaving it. Each rejoin makes a new one, with new memory, so that a
/// rank which was masked but still runs can reach only memory that nobody uses.
struct Membership {
  struct PeerMemory {
    Remote mailbox;
    std::optional<Remote> relay;
    // These are set if the peer is another rank of this node.
    std::optional<Loan> flags_loan;
    std::optional<Loan> arena_loan;
    std::optional<Loan> relay_loan;
  };

  /// Collective. It makes the endpoint too if there is none yet, so that all ranks learn if that fails.
  Membership(std::optional<Endpoint>& endpoint, const GroupOptions& options, const AllGather& all_gather,
             const Poll& poll);

  /// The state from which the stages start at step 0.
  std::unique_ptr<RankState> initial_state() const;
  std::int64_t buffer_bytes() const;
  ProxyMailbox& own_mailbox() const { return *static_cast<ProxyMailbox*>(mailbox->memory().data); }

  std::optional<BufferLayout> layout;
  int ranks_on_this_gpu = 0;
  std::optional<Region> flags;
  std::optional<Region> mailbox;
  std::optional<Region> arena;
  std::optional<Region> relay;
  std::vector<std::string> tickets;  ///< Those that this rank has exported.
  std::shared_ptr<Pool> pool;
  std::vector<PeerMemory> peers;  ///< Indexed by rank, this one included.

 private:
  std::string export_region(Endpoint& endpoint, const Region& region);
  /// Allocates the flags and the mailbox, and returns this rank's introduction to its peers.
  std::string introduce(Endpoint& endpoint, const GroupOptions& options);
  /// Tries to map each peer's flags and mailbox, and returns each rank's node.
  std::vector<int> find_nodes(Endpoint& endpoint, const GroupOptions& options,
                              const std::vector<std::string>& introductions, const AllGather& all_gather,
                              const Poll& poll);
  void share_buffers(Endpoint& endpoint, const GroupOptions& options, const AllGather& all_gather, const Poll& poll);
  PeerView view_of(int rank) const;
  /// The local address of one of a rank's regions: `own` if the rank is this one, and otherwise that loan.
  char* address_in(int rank, const std::optional<Region>& own, std::optional<Loan> PeerMemory::* theirs) const;
};

}  // namespace crossdock::ep
