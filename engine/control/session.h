#pragma once

#include <memory>
#include <optional>

#include "engine/control/local_endpoint.h"
#include "engine/transport/framed_stream.h"
#include "engine/transport/progress_timer.h"

namespace crossdock {

/// No frame of a handshake is longer.
inline constexpr std::size_t kMaxHandshakeBytes = 4096;

/// When a handshake that began at `began` is given up.
Instant handshake_deadline(const Settings& settings, Instant began);

/// What a handshake has proved.
struct SessionInfo {
  PeerInfo peer;
  std::shared_ptr<PeerPage> page;      ///< Null unless the session runs over a local socket.
  std::string_view transport;          ///< What a call over the session reports. It is a string literal.
  bool over_fabric = false;            ///< The session carries only ordered calls: see FabricCalls.
  std::optional<Duration> idle_limit;  ///< The session ends once nothing has come for this long.

  /// Reads it from the peer's introduction or welcome, which came in `received` over `socket`.
  static SessionInfo from_handshake(const Settings& ours, const EndpointInfo& theirs, Incarnation incarnation,
                                    bool local, const os::Fd& socket, const Frame& received);
};

/// Queues an introduction or a welcome, which gives the peer its pairing key. A local peer also gets the control page.
void queue_endpoint_info(FramedStream& stream, FrameKind kind, const LocalEndpoint& endpoint, const Key& key,
                         bool local);

/// Throws Malformed unless the ping is for this endpoint.
void check_ping(Frame& ping, Incarnation ours);

class Session;

/// What a Session tells the layer that owns it, under the peer's lock.
class SessionHandler {
 public:
  /// Makes the connection of a dialled session, with its first frames queued. It may set `info.peer.local`.
  virtual FramedStream dial(SessionInfo& info) = 0;
  /// Gets each frame of a dialled session, until it has marked the session ready.
  virtual void on_handshake_frame(const std::shared_ptr<Session>& session, Frame& frame, FramedStream& stream) = 0;
  /// Gets every frame after the handshake, but for those that only check the connection.
  virtual void on_frame(const std::shared_ptr<Session>& session, Frame& frame) = 0;
  /// A long frame has grown, in either direction.
  virtual void on_progress(Instant now) = 0;
  /// The session may have room for more calls.
  virtual void on_writable(Session& session) = 0;
  /// The handler must close the session.
  virtual void on_failure(Session& session, const std::exception& error) = 0;

 protected:
  ~SessionHandler() = default;
};

/// One control connection to a peer, or one connection for calls over a NIC. Either side may call over it. Used under
/// the peer's lock.
///
/// Its task reads without the lock, and takes the lock anew for each frame.
class Session final : public os::Task {
 public:
  /// Dials the peer at `when`. The peer owns the handler.
  Session(const LocalEndpoint& endpoint, PeerState& peer, SessionHandler& handler, Instant when);
  /// Takes over an accepted connection, whose welcome has been queued.
  Session(const LocalEndpoint& endpoint, PeerState& peer, SessionHandler& handler, FramedStream stream,
          SessionInfo info);

  bool dialled() const { return dialled_; }
  /// Whether the handshake has succeeded. From then on `info` and `page` are constant, and need no lock.
  bool ready() const { return ready_; }
  bool closed() const { return closed_; }
  Instant created() const { return created_; }
  /// When bytes last came, from the end of the handshake on.
  Instant last_heard() const { return last_heard_; }
  std::size_t backlog() const { return stream_ ? stream_->backlog() : 0; }

  const PeerInfo& info() const { return info_.peer; }
  const std::shared_ptr<PeerPage>& page() const { return info_.page; }
  std::string_view transport() const { return info_.transport; }
  bool over_fabric() const { return info_.over_fabric; }

  /// Ends the handshake of a dialled session.
  void mark_ready(SessionInfo info);

  /// Sends a frame whose body is `head` and then `rest`, which may be long and is not copied. It never fails: a broken
  /// connection is dealt with at the next step.
  void send(FrameKind kind, std::string_view head, std::string rest = {}, std::vector<os::Fd> descriptors = {});
  /// Writes what is queued, without waiting for a step under way to do that. It never fails.
  void flush_now();
  /// The handler is not told.
  void close();

 private:
  os::Next step() override;
  /// The peer's calls, and other threads' replies, would wait for the helper's next time slice.
  bool yields_while_helped() const override { return false; }
  /// Returns nothing once the session is closed.
  std::optional<os::Next> exchange_frames();
  void on_frame(Frame& received);
  void on_input();
  os::Next flush(bool more_input);
  /// When the handshake is given up, or else when the session has been idle for too long.
  Instant deadline() const;
  std::shared_ptr<Session> self() { return std::static_pointer_cast<Session>(shared_from_this()); }

  const LocalEndpoint& endpoint_;
  const std::shared_ptr<PeerState> peer_;
  SessionHandler& handler_;
  const bool dialled_;
  const Instant created_;
  std::optional<FramedStream> stream_;  ///< Only the task reads from it, and needs no lock for that.
  SessionInfo info_;
  Instant last_heard_;
  ProgressTimer progress_reports_;
  bool ready_;
  bool closed_ = false;
  bool write_failed_ = false;
  bool in_step_ = false;  ///< The step will flush what is queued meanwhile, in one call.
};

}  // namespace crossdock
