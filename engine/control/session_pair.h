#pragma once

#include <array>
#include <memory>
#include <utility>

#include "engine/control/connection_limit.h"
#include "engine/control/session.h"

namespace crossdock {

/// The session that this endpoint has dialled to a peer, and the one that it has accepted from that peer. Both sides
/// may dial at once, and both sessions then stay. Used under the peer's lock.
class SessionPair {
 public:
  explicit SessionPair(ConnectionLimit& limit) : limit_(limit) {}

  // Each of these may be null.
  const std::shared_ptr<Session>& dialled() const { return dialled_; }
  const std::shared_ptr<Session>& accepted() const { return accepted_; }
  std::shared_ptr<Session> dialled_if_ready() const { return dialled_ && dialled_->ready() ? dialled_ : nullptr; }
  std::array<std::shared_ptr<Session>, 2> both() const { return {dialled_, accepted_}; }

  // These start the session. The one before it must have been dropped.
  void set_dialled(std::shared_ptr<Session> session) {
    dialled_ = std::move(session);
    dialled_->wake();
  }
  void set_accepted(std::shared_ptr<Session> session) {
    accepted_ = std::move(session);
    limit_.add();
    accepted_->wake();
  }

  /// Closes the session. Returns it, since the pair may have been its last owner.
  [[nodiscard]] std::shared_ptr<Session> drop(Session& session) {
    std::shared_ptr<Session> dropped = std::static_pointer_cast<Session>(session.shared_from_this());
    session.close();
    if (dialled_ == dropped) dialled_.reset();
    if (accepted_ == dropped) {
      accepted_.reset();
      limit_.remove();
    }
    return dropped;
  }

 private:
  ConnectionLimit& limit_;
  std::shared_ptr<Session> dialled_;
  std::shared_ptr<Session> accepted_;
};

}  // namespace crossdock
