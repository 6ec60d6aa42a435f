#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/ep/geometry.h"
#include "engine/ep/polling.h"
#include "engine/ep/pool.h"

namespace crossdock::ep {

/// A rank's shared memory, and its reach into its peers'. A group that rejoins makes a new one, so that a rank which
/// was masked, and still runs, reaches only memory that nobody uses.
struct Membership {
  struct Member {
    Remote desk;
    std::optional<Remote> relay;
    /// These are set if it is another rank of this node.
    std::optional<Loan> flags_loan;
    std::optional<Loan> arena_loan;
    std::optional<Loan> relay_loan;
  };

  /// Collective.
  Membership(Endpoint& endpoint, const ExpertOptions& options, const AllGather& all_gather, const Poll& poll);

  /// What kernels need to start from step 0.
  std::unique_ptr<State> first_state() const;
  std::int64_t buffer_bytes() const;
  Desk& own_desk() const { return *static_cast<Desk*>(desk->memory().data); }

  std::optional<Geometry> geometry;
  int ranks_on_this_gpu = 0;
  std::optional<Region> flags;
  std::optional<Region> desk;
  std::optional<Region> arena;
  std::optional<Region> relay;
  std::vector<std::string> tickets;
  std::shared_ptr<Pool> pool;
  std::vector<Member> members;

 private:
  std::string share(Endpoint& endpoint, const Region& region);
  std::vector<int> find_nodes(Endpoint& endpoint, const ExpertOptions& options, const AllGather& all_gather,
                              const Poll& poll);
  void share_buffers(Endpoint& endpoint, const ExpertOptions& options, const AllGather& all_gather, const Poll& poll);
  Contact contact_with(int rank) const;
  char* address_in(int rank, const std::optional<Region>& own, std::optional<Loan> Member::* theirs) const;
};

}  // namespace crossdock::ep
