#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/memory/control_page.h"
#include "engine/os/executor.h"
#include "engine/transport/backend.h"
#include "engine/transport/framed_stream.h"
#include "engine/transport/progress_timer.h"

namespace crossdock {

struct Core;
struct PeerState;

/// One control connection, from its handshake on. Either side may call over it. Used under the endpoint's lock.
class Session final : public os::Task {
 public:
  /// A stranger's, until it says hello.
  Session(Core& core, os::Fd accepted, bool local);
  /// Dials at `when`.
  Session(Core& core, std::shared_ptr<PeerState> peer, Instant when);

  bool dialled() const { return dialled_; }
  bool ready() const { return ready_; }
  bool closed() const { return closed_; }
  Instant born() const { return born_; }
  /// When bytes last came, from the end of the handshake on.
  Instant last_heard() const { return last_heard_; }
  std::size_t backlog() const { return channel_ ? channel_->backlog() : 0; }
  /// Null until a stranger has been admitted.
  const std::shared_ptr<PeerState>& peer() const { return peer_; }
  const PeerInfo& acquaintance() const { return acquaintance_; }
  /// Null unless the peer is local.
  const std::shared_ptr<PeerPage>& page() const { return page_; }

  /// Never fails: a broken connection is dealt with at the next step.
  void send(FrameKind kind, std::string_view body, std::vector<os::Fd> descriptors = {});
  /// Quietly: `Connections` is not told.
  void close();

 private:
  os::Next step() override;
  os::Next converse();
  void dial();
  void greet(FrameKind kind, std::string_view body);
  void refuse(const Error& error);
  void on_stranger(Frame& received);
  void on_hello(const Hello& hello, const Frame& received);
  void on_reply(Frame& received);
  void on_frame(Frame& received);
  void on_ping(Frame& received);
  void on_input();
  void meet(const EndpointInfo& card, Incarnation incarnation, const Frame& received);
  void on_failure(const std::exception& error);
  std::shared_ptr<Session> self() { return std::static_pointer_cast<Session>(shared_from_this()); }

  Core& core_;
  std::shared_ptr<PeerState> peer_;
  std::optional<FramedStream> channel_;
  PeerInfo acquaintance_;
  std::shared_ptr<PeerPage> page_;
  Instant born_;
  Instant last_heard_;
  ProgressTimer reports_;
  std::vector<Credential> shown_;
  bool dialled_;
  bool greeted_ = false;
  bool ready_ = false;
  bool closed_ = false;
  bool in_step_ = false;
};

}  // namespace crossdock
