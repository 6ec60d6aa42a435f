#include "engine/owner/remote_holder.h"

#include <algorithm>

namespace crossdock {
namespace {

constexpr Duration kLongestWaitForDrain = 1s;

}  // namespace

RemoteHolder::RemoteHolder(Pairing& pairing, const DirectAccess& access, const std::shared_ptr<Session>& session)
    : pairing_(pairing.peer().share(pairing)), access_(access), session_(session), local_(session->info().local) {}

bool RemoteHolder::is_fenced() const {
  if (access_.rails.closing()) return false;
  if (pairing_->dead() || Clock::now() >= drained_) return true;
  // Whatever a local holder starts later, it first checks against this endpoint's control page.
  if (local_) return access_.rails.count() == 0;
  const std::shared_ptr<Session> granted_over = session_.lock();
  return !access_.maps_remotely && (!granted_over || granted_over->closed());
}

bool RemoteHolder::fence(TicketId ticket, Duration timeout) {
  const std::scoped_lock lock(pairing_->peer().mutex());
  if (is_fenced()) return true;
  const Instant now = Clock::now();
  first_asked_ = std::min(first_asked_, now);
  const bool silent = now - first_asked_ > std::min(timeout / 2, kLongestWaitForDrain);
  if (silent && !access_.maps_remotely && !access_.rails.closing()) {
    // The holder loses its connection, and with it its rails. Its transfers under other tickets start again.
    pairing_->reconnect(kNever);
  } else if (!asking_ && drained_ == kNever) {
    ask_to_drain(ticket);
  }
  return false;
}

void RemoteHolder::ask_to_drain(TicketId ticket) {
  asking_ = true;
  const DrainCall call{ticket, pairing_->endpoint().closed()};
  pairing_->client().call(CallKind::drain, call.encode(), [holder = shared_from_this()](const RpcReply& reply) {
    holder->asking_ = false;
    if (!reply.error) {
      holder->drained_ = Clock::now();
    } else if (const Fault fault = reply.error->fault(); fault == Fault::peer_lost || fault == Fault::access_denied) {
      // The holder's port is closed, or another process has it now.
      holder->drained_ = Clock::now() + kGraceAfterDeath;
    }
  });
}

}  // namespace crossdock
