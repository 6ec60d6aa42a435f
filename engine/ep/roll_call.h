#pragma once

// Lets the ranks of a group find out which of them are still there, with no process group.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/ep/host/polling.h"

namespace crossdock::ep {

/// One attempt of one rank. Its messages are notifications between the group's endpoints.
///
/// Each attempt has a random number, and a message counts only if it repeats its receiver's. So what a failed attempt
/// has left in a queue is harmless, and ranks need not have made equally many.
class RollCall {
 public:
  struct Roster {
    std::vector<bool> absent;
    bool restart = false;  ///< A rank is absent, or has asked for a restart.
  };

  /// `peers` is indexed by rank, and must outlive the object. The roll call clears the entry of a rank that has closed.
  RollCall(Endpoint& endpoint, std::vector<std::optional<Peer>>& peers, int rank);
  ~RollCall();

  /// Tells the peers that this rank has closed its group. Its endpoint may stay open for as long as they map its
  /// memory.
  static std::vector<Transfer> announce_close(Endpoint& endpoint, const std::vector<std::optional<Peer>>& peers);

  /// Waits until each other rank has come too, or can be left out. That goes for a rank that is dead, closed or can't
  /// be reached, and after `patience` for one that a rank which has come lists in `masked`. Throws if any other rank
  /// doesn't come. The ranks that return have the same roster.
  Roster take(const std::vector<bool>& masked, bool wants_restart, Duration patience, const Poll& poll);
  /// An AllGather among those that have come. This rank's own bytes stand in for those of each absent rank.
  std::vector<std::string> all_gather(const std::string& ours, const Poll& poll);

 private:
  struct Other {
    std::uint64_t attempt = 0;  ///< The rank's latest that this one has heard of.
    bool has_come = false;
    std::map<std::uint32_t, std::string> parts;  ///< What it has sent, by round. Round 0 is the greeting.
    std::optional<Transfer> sending;
    std::optional<Error> failure;  ///< That of the last message which has ended.
    bool answers = false;          ///< The last message which has ended was delivered.
  };

  int size() const { return static_cast<int>(others_.size()); }
  Other& other(int rank) { return others_[static_cast<std::size_t>(rank)]; }
  /// Waits a moment for messages, and repeats this round's to the ranks for which it is still waiting.
  void exchange_messages(const Poll& poll);
  void send(int rank);
  void receive(const Notification& notification);
  /// Returns the roster's bytes, if it is time to end the roll call.
  std::optional<std::string> propose_roster(bool is_overdue);

  Endpoint& endpoint_;
  std::vector<std::optional<Peer>>& peers_;
  const int rank_;
  std::vector<Other> others_;  ///< Indexed by rank, this one included.
  std::uint32_t round_ = 0;
  Instant next_repeat_;
  std::vector<Transfer> superseded_;
};

}  // namespace crossdock::ep
