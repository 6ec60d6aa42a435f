#include "engine/control/fabric_calls.h"

#include <algorithm>

namespace crossdock {
namespace {

// A NIC reports a dead link by itself, but not a link that flow control has paused.
constexpr Duration kLongestWaitForReply = 1s;
// A session holds a queue pair, pinned memory and descriptors, which a peer that has fallen silent need not keep.
constexpr Duration kIdleLimit = 1min;

bool carries_calls(Backend& backend) { return backend.messaging() && backend.messaging()->carries_calls(); }

// Calls take the backend that any memory would take.
Backend* backend_for_calls(const BackendList& backends, const PeerInfo& peer) {
  for (const auto& backend : backends) {
    if (!backend->takes_any_memory() || !BackendList::unreachable_reason(*backend, peer).empty()) continue;
    return carries_calls(*backend) ? backend.get() : nullptr;
  }
  return nullptr;
}

SessionInfo fabric_session_info(const PeerInfo& peer, const Backend& backend) {
  return {.peer = peer, .transport = backend.name(), .over_fabric = true, .idle_limit = kIdleLimit};
}

FramedStream encrypted(std::unique_ptr<Stream> stream, TlsRole role, const Key& key) {
  FramedStream framed(std::move(stream));
  framed.start_tls(role, key);
  return framed;
}

}  // namespace

void FabricCalls::connect(const PeerInfo& info, const Key& their_key) {
  if (!backend_) backend_ = backend_for_calls(endpoint_.backends(), info);
  if (!*backend_ || sessions_.dialled() || client_.fabric_session() || !backoff_.due(Clock::now())) return;
  info_ = info;
  their_key_ = their_key;
  sessions_.set_dialled(std::make_shared<Session>(endpoint_, peer_, static_cast<SessionHandler&>(*this), Clock::now()));
}

FramedStream FabricCalls::dial(SessionInfo& /*info*/) {
  Backend& backend = *backend_.value();
  const Greeting greeting(peer_, their_key_, 0, ConnectionKind::calls, backend.name());
  return encrypted(backend.messaging()->dial(info_, greeting), TlsRole::client, greeting.key_for(Purpose::fabric_tls));
}

void FabricCalls::on_handshake_frame(const std::shared_ptr<Session>& session, Frame& frame, FramedStream& /*stream*/) {
  if (frame.kind != FrameKind::welcome) throw Malformed("expected a welcome");
  frame.body.finish();
  session->mark_ready(fabric_session_info(info_, *backend_.value()));
  if (!client_.fabric_session()) client_.switch_fabric_to(session);
}

void FabricCalls::accept(const PeerInfo& info, const ConnectionHello& hello, const Key& our_key, FramedStream socket) {
  Backend* backend = endpoint_.backends().find(hello.transport);
  if (!backend || !carries_calls(*backend)) return;
  FramedStream stream = encrypted(backend->messaging()->accept(info, std::move(socket), {}), TlsRole::server,
                                  hello.key_for(Purpose::fabric_tls, our_key));
  stream.queue(frame(FrameKind::welcome, {}));
  if (sessions_.accepted()) drop(*sessions_.accepted());  // The peer dials only once it has given that session up.
  sessions_.set_accepted(std::make_shared<Session>(endpoint_, peer_, static_cast<SessionHandler&>(*this),
                                                   std::move(stream), fabric_session_info(info, *backend)));
}

// A frame shows that the session works, so this endpoint's own calls need no second one.
void FabricCalls::on_frame(const std::shared_ptr<Session>& session, Frame& frame) {
  if (frame.kind != FrameKind::call && frame.kind != FrameKind::reply) throw Malformed("an unknown kind of frame");
  if (!client_.fabric_session()) client_.switch_fabric_to(session);
  control_.on_frame(session, frame);
}

void FabricCalls::on_failure(Session& session, const std::exception& error) {
  log(LogLevel::debug, fmt::format("calls to {} have lost their way over a NIC: {}", peer_.label(), error.what()));
  last_failure_ = error.what();
  backoff_.failed_in_use();
  drop(session);
}

void FabricCalls::check_progress(Instant now) {
  const std::shared_ptr<Session> session = client_.fabric_session();
  const Instant cutoff = now - std::min(stall_limit(endpoint_.settings()), kLongestWaitForReply);
  if (session && std::max(client_.oldest_ordered_call(), session->last_heard()) < cutoff) {
    on_failure(*session, Error(Fault::timeout, "a call got no reply"));
  }
}

std::string FabricCalls::condition() const {
  constexpr std::string_view kSubject = "; atomics, signals and notifications";
  if (const auto& session = client_.fabric_session()) return fmt::format("{} take {}", kSubject, session->transport());
  return last_failure_.empty() ? "" : fmt::format("{} have left the NIC: {}", kSubject, last_failure_);
}

void FabricCalls::drop(Session& session) {
  const auto dropped = sessions_.drop(session);
  if (client_.fabric_session() == dropped) client_.switch_fabric_to(sessions_.dialled_if_ready());
}

void FabricCalls::drop_sessions() {
  for (const auto& session : sessions_.both()) {
    if (session) drop(*session);
  }
}

}  // namespace crossdock
