#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/transport/framed_stream.h"
#include "engine/transport/peer_info.h"
#include "engine/transport/peer_state.h"
#include "engine/transport/sub_transfer.h"
#include "engine/wire/calls.h"

namespace crossdock {

/// A call to a peer that has no reply yet.
struct RpcCall;

/// How a call ended.
struct RpcReply {
  std::optional<Error> error;
  /// The reply, whose body has the result. Null if the call failed on this side, as when the peer was lost.
  Frame* frame = nullptr;
  /// The peer's control page, if the reply came over a local socket.
  std::shared_ptr<PeerPage> page;
  std::string_view transport;  ///< That carried the reply.

  bool from_peer() const { return frame != nullptr; }
};

/// Runs once, under the peer's lock, unless the call is abandoned.
using RpcCallback = std::function<void(const RpcReply&)>;

/// What a link needs to know to make connections to the peer.
struct PeerStatus {
  const PeerInfo* info = nullptr;  ///< Null until the first handshake.
  bool connected = false;          ///< A control connection is ready.
  Key key;                         ///< The pairing key to prove.
  std::uint64_t epoch = 0;         ///< Of the connections that are made now.
  Instant last_reply;              ///< When the peer last replied to a call.
};

/// A link's only way to call into the engine. There is one for each peer, and the caller holds that peer's lock.
class LinkHost {
 public:
  virtual PeerState& peer() const = 0;  ///< Needs no lock.
  virtual PeerStatus status() const = 0;

  // A link accounts for each byte once, after it has left the guard. These do nothing to a transfer that is ending.
  virtual void completed(const SubTransfer& sub_transfer, std::uint64_t bytes, std::uint64_t old_word) = 0;
  virtual void failed(const SubTransfer& sub_transfer, const Error& error) = 0;
  /// Hands bytes back, to be routed anew once the peer is fenced.
  virtual void reroute(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t length,
                       Instant last_progress) = 0;
  /// Keeps the transfer off this link's backend from now on, because the backend can't use its local memory.
  virtual void exclude_backend(const SubTransfer& sub_transfer, const std::string& why) = 0;
  /// Counts a slice that has arrived compressed.
  virtual void count_compression(std::string_view transport, std::uint64_t bytes, std::uint64_t saved_bytes) = 0;

  /// Calls the peer over the control connection. The callback never runs before this returns.
  virtual std::shared_ptr<RpcCall> call(CallKind kind, std::string body, RpcCallback callback) = 0;
  /// Makes the proof that stands for one of the peer's tickets in a call.
  virtual TicketProof prove(const Credential& ticket) = 0;
  virtual void abandon(RpcCall& call) = 0;

  /// A connection has failed, so every link to the peer gives its connections up. A fence is then owed if they carried
  /// anything, or with `always_fence`.
  virtual void interrupt_links(bool always_fence) = 0;
  /// Has every link to the peer make connections for what it has queued.
  virtual void resume_links() = 0;
  /// Whether no fence is owed, so that a link may make connections. If one is, the links are resumed after it.
  virtual bool fenced() = 0;
  /// A link has gone down or come up, or the last of its stray writes has been acknowledged.
  virtual void link_changed() = 0;

 protected:
  ~LinkHost() = default;
};

/// These two take the peer's lock, for a link's task that has nothing else to do under it.
inline void report_completed(const SubTransfer& sub_transfer, std::uint64_t bytes, std::uint64_t old_word = 0) {
  const std::scoped_lock lock(sub_transfer.host->peer().mutex());
  sub_transfer.host->completed(sub_transfer, bytes, old_word);
}

inline void report_failed(const SubTransfer& sub_transfer, const std::exception& error) {
  const std::scoped_lock lock(sub_transfer.host->peer().mutex());
  sub_transfer.host->failed(sub_transfer, as_error(error));
}

}  // namespace crossdock
