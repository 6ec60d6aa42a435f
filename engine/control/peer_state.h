#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "engine/control/rpc_client.h"
#include "engine/control/session.h"
#include "engine/initiator/remote_state.h"
#include "engine/os/text.h"
#include "engine/owner/notification_queue.h"
#include "engine/owner/served_rails.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

class ServerConnection;
struct Search;

/// All that an endpoint knows of another. Guarded by the endpoint's lock, but for the constants.
struct PeerState : std::enable_shared_from_this<PeerState> {
  PeerState(std::shared_ptr<Core> endpoint, Incarnation its_incarnation, std::string its_name, std::string its_address);
  ~PeerState();

  const std::shared_ptr<Core> core;
  const Incarnation incarnation;
  const std::string name;
  const std::string address;
  std::string label() const { return printable(name); }
  /// Logs it, unless it has been logged of this peer before.
  void warn(const std::string& warning);

  // The pairing, and its connections. See Connections.
  const Key our_key;  ///< It shows this to us.
  Key their_key;      ///< We show this to it.
  std::shared_ptr<Session> outgoing;
  std::shared_ptr<Session> incoming;
  std::shared_ptr<Session> session;  ///< The one of those two that our calls take; null unless it is ready.
  std::optional<PeerInfo> acquaintance;
  std::string trouble;    ///< What went wrong with the last connection.
  bool departed = false;  ///< Known to be dead or closed.
  std::optional<std::list<std::shared_ptr<PeerState>>::iterator> dormant;
  Caller calls{*this};

  // Its tickets that we have opened, and the routes to their memory. See Router.
  TicketIndex<RemoteState> holdings;
  Credential introduction;      ///< The last ticket opened, in case its handle is dropped before we have paired.
  bool refused_ticket = false;  ///< Since the last handshake that succeeded.
  TicketIndex<InflightCount> drainable_claims;
  /// By its buffer, whether that may be written, the memory here, and the rank from which the search began.
  std::map<std::tuple<BufferId, bool, Place, std::size_t>, std::shared_ptr<Choice>> choices;
  std::deque<std::shared_ptr<Search>> searches;
  Instant imported;  ///< When this side last finished mapping something; kNever while it is at it.
  std::map<std::string_view, std::set<std::string>> verdicts;
  std::set<std::string> warnings;

  // Our transfers to it. See Transfers and Fences.
  std::vector<std::shared_ptr<TransferState>> parked;
  bool stirred = false;
  Instant next_stir;
  std::deque<std::shared_ptr<TransferState>> persistent_notes;                 ///< Only the first is under way.
  std::map<std::pair<const Backend*, bool>, std::unique_ptr<PeerLink>> links;  ///< By backend and `by_rails`.
  BackendSet down = 0;
  std::uint64_t epoch;            ///< Of the connections and rails that we dial now.
  std::uint64_t stale_epoch = 0;  ///< Those up to this one have been given up.
  std::uint64_t fences_owed = 0;  ///< Counts the reasons to fence,
  std::uint64_t fences_done = 0;  ///< and those that the peer has confirmed.
  bool fencing = false;
  std::size_t stray_writes = 0;  ///< Slices of failed writes, sent and not yet acknowledged.

  // What we serve to it. See Service and Inbox.
  struct Served {
    std::optional<std::string> answer;  ///< Unset while the call is pending.
    std::weak_ptr<Session> session;
  };
  std::map<std::uint64_t, Served> served;
  std::uint64_t highest_served = 0;
  std::uint64_t fenced_epoch = 0;
  std::vector<std::shared_ptr<ServerConnection>> connections;
  ServedRails rails;
  std::set<BufferId> named;  ///< The buffers that it must be told to forget.
  bool maps_afar = false;    ///< It has been given a handle that nothing here can take back.
  std::size_t pending_calls = 0;
  std::array<Unread, 2> unread;
};

}  // namespace crossdock
