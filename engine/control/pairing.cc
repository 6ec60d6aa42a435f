#include "engine/control/pairing.h"

#include <utility>

#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr Duration kPauseAfterFailedHandshake = 20ms;
// How long a peer's second session may outlast its first, once the peer is known to be going.
constexpr Duration kLongestDeparture = 1s;

bool is_connection_refused(const std::exception& error) {
  const auto* system = dynamic_cast<const os::SystemError*>(&error);
  return system && system->number() == ECONNREFUSED;
}

}  // namespace

Pairing::Pairing(PairingContext& context, PeerState& peer, PairingEvents& events)
    : context_(context),
      peer_(peer),
      events_(events),
      our_key_(os::random<Key>()),
      our_proofs_(TicketProver::for_calls_of(context.endpoint.incarnation())),
      their_proofs_(TicketProver::for_calls_of(peer.incarnation())),
      sessions_(context.limit),
      client_(context.endpoint, [this](CallKind kind) { on_new_call(kind); }),
      server_(peer),
      fabric_calls_(context.endpoint, context.limit, peer, client_, *this) {}

void Pairing::on_new_call(CallKind kind) {
  watch_deadlines();
  connect();
  if (kind == CallKind::fence) {
    fabric_calls_.drop_sessions();  // A fence follows a failure, and must not wait on the NIC that may have failed.
  } else if (is_ordered(kind) && session()) {
    fabric_calls_.connect(session()->info(), their_key_);
  }
}

void Pairing::connect(Duration delay) {
  if (session() || sessions_.dialled() || shut_down_) return;
  sessions_.set_dialled(
      std::make_shared<Session>(endpoint(), peer_, static_cast<SessionHandler&>(*this), Clock::now() + delay));
}

FramedStream Pairing::dial(SessionInfo& info) {
  std::unique_ptr<SocketStream> socket;
  if (endpoint().backends().use_local_sockets()) {
    try {
      socket = std::make_unique<SocketStream>(local_address_of(peer_.incarnation()).dial());
      info.peer.local = true;
    } catch (const os::SystemError& error) {
      if (error.number() == EAGAIN) throw;  // The peer is on this host, and is busy.
    }
  }
  FramedStream stream(socket ? std::move(socket) : std::make_unique<SocketStream>(peer_.tcp_paths()));
  handshake_ = std::make_unique<DiallerHandshake>(endpoint().identity(), peer_.incarnation(), their_key_,
                                                  events_.tickets_to_show(ticket_refused_ ? Hello::kMaxTickets : 1));
  stream.queue(handshake_->greeting());
  return stream;
}

void Pairing::on_handshake_frame(const std::shared_ptr<Session>& session, Frame& frame, FramedStream& stream) {
  const bool local = session->info().local;
  if (frame.kind == FrameKind::refusal) return on_refusal(*session, read_error(frame.body, frame.body.get<Fault>()));
  if (!stream.encrypted()) {
    handshake_->start_tls(frame, stream);
    return queue_endpoint_info(stream, FrameKind::introduction, endpoint(), our_key_, local);
  }
  if (frame.kind != FrameKind::welcome) throw Malformed("expected a welcome");
  const EndpointInfo theirs = EndpointInfo::read(frame.body);
  SessionInfo info =
      SessionInfo::from_handshake(endpoint().settings(), theirs, peer_.incarnation(), local, stream.socket(), frame);
  // The dialler makes this check, because the reasons then reach the user who can act on them.
  endpoint().backends().require_reach(info.peer);
  session->mark_ready(std::move(info));
  handshake_.reset();
  on_welcome(session, theirs.key);
}

void Pairing::accept_session(FramedStream stream, SessionInfo info, const Key& their_key) {
  const auto session = std::make_shared<Session>(endpoint(), peer_, static_cast<SessionHandler&>(*this),
                                                 std::move(stream), std::move(info));
  if (sessions_.accepted()) drop(*sessions_.accepted());  // The peer dials only once it has given that session up.
  sessions_.set_accepted(session);
  on_welcome(session, their_key);
}

void Pairing::accept_connection(const ConnectionHello& hello, FramedStream socket,
                                std::span<const os::Fd> descriptors) {
  if (!info_ || dead_) return;
  if (hello.kind == ConnectionKind::calls) return fabric_calls_.accept(*info_, hello, our_key_, std::move(socket));
  events_.on_data_connection(hello, std::move(socket), descriptors);
}

void Pairing::on_welcome(const std::shared_ptr<Session>& session, const Key& their_key) {
  context_.dormant.remove(peer_);
  info_ = session->info();
  peer_.set_last_failure({});
  ticket_refused_ = false;
  if (their_key_ && their_key_ != their_key) {
    client_.fail_unrepeatable({Fault::peer_lost, "the connection was down for so long that it forgot us"});
  }
  if (!client_.session()) {
    if (their_key_) ++context_.reconnects;
    client_.switch_to(session);
  }
  their_key_ = their_key;
}

void Pairing::on_refusal(Session& session, const Error& error) {
  if (error.fault() == Fault::failed) {
    return give_up(session, {Fault::failed, fmt::format("it could not admit us: {}", error.what())});
  }
  if (error.fault() != Fault::access_denied) return give_up(session, error);
  // The tickets that were not shown may still be valid.
  events_.on_tickets_refused(handshake_->tickets(), error);
  ticket_refused_ = true;
  events_.tickets_to_show(1).empty() ? give_up(session, error) : redial(session, error.what(), {});
}

void Pairing::on_frame(const std::shared_ptr<Session>& session, Frame& frame) {
  switch (frame.kind) {
    case FrameKind::call:
      return on_call(session, frame.body);
    case FrameKind::reply:
      return client_.on_reply(*session, frame);
    case FrameKind::forget:
      events_.on_buffer_freed(frame.body.get<BufferId>());
      return frame.body.finish();
    case FrameKind::goodbye:
      return on_departure(*session, {Fault::peer_lost, "it has closed its endpoint"});
    default:
      throw Malformed("an unknown kind of frame");
  }
}

void Pairing::on_call(const std::shared_ptr<Session>& session, Reader& in) {
  const std::optional<IncomingCall> call = server_.accept(session, in);
  if (!call) return;
  try {
    events_.on_call(*call, in);
  } catch (const std::exception& error) {
    server_.refuse(*call, error);
  }
}

void Pairing::on_writable(Session& session) {
  if (client_.session().get() == &session || client_.fabric_session().get() == &session) client_.send_waiting();
}

void Pairing::on_failure(Session& session, const std::exception& error) {
  if (ConnectionLimit::is_shortage(error)) context_.limit.warn_of_shortage(error);
  const std::string address = printable(peer_.address());
  if (is_connection_refused(error)) {
    give_up(session, {Fault::peer_lost,
                      fmt::format("nothing listens at {}; its process has ended, or closed its endpoint", address)});
  } else if (as_error(error).fault() == Fault::no_route) {
    give_up(session, as_error(error));
  } else if (dynamic_cast<const Malformed*>(&error)) {
    give_up(session, {Fault::peer_lost, fmt::format("at {}, {}", address, error.what())});
  } else {
    redial(session, error.what(), session.ready() ? 0ms : kPauseAfterFailedHandshake);
  }
}

void Pairing::drop(Session& session) {
  const auto dropped = sessions_.drop(session);
  if (client_.session() == dropped) {
    const std::shared_ptr<Session> dialled = sessions_.dialled_if_ready();
    client_.switch_to(dialled ? dialled : sessions_.accepted());
  }
  if (session.ready()) events_.on_session_lost();
  if (client_.session() || !their_key_ || dead_) return;
  if (std::shared_ptr<PeerState> forgotten = context_.dormant.add(peer_.shared_from_this())) {
    peer_.mutex().after_unlock([dropped = std::move(forgotten)] {});
  }
}

void Pairing::redial(Session& session, const std::string& why, Duration delay) {
  if (session.ready() && departure_) return on_departure(session, *departure_);
  if (session.ready() && session.page() && !session.page()->alive()) return on_departure(session, owner_gone());
  log(LogLevel::debug, fmt::format("lost a connection to {}: {}", peer_.label(), why));
  peer_.set_last_failure(why);
  drop(session);
  if (client_.busy()) connect(delay);
}

void Pairing::give_up(Session& session, const Error& error) {
  drop(session);
  // The peer may have dialled meanwhile, from where this endpoint can't dial it.
  if (!client_.session()) lose(error);
}

void Pairing::reconnect(Instant time) {
  for (const auto& session : sessions_.both()) {
    if (session && session->created() < time) drop(*session);
  }
  if (client_.busy()) connect();
}

// The other session may still hold replies that the peer sent before it went, so it is read to its end first.
void Pairing::on_departure(Session& session, const Error& error) {
  if (!departure_) departure_ = error;
  const std::shared_ptr<Session>& other =
      sessions_.dialled().get() == &session ? sessions_.accepted() : sessions_.dialled();
  if (!other || !other->ready()) return mark_dead(*departure_);
  drop(session);
  peer_.defer(
      [this] {
        if (!dead_) mark_dead(*departure_);
      },
      Clock::now() + kLongestDeparture);
}

void Pairing::lose(const Error& error) {
  peer_.set_last_failure(error.what());
  events_.on_peer_lost(error);
  client_.fail_all(error);
  fabric_calls_.drop_sessions();
  reconnect(kNever);
}

void Pairing::mark_dead(const Error& error) {
  dead_ = true;
  context_.dormant.remove(peer_);
  lose(error);
  events_.on_peer_dead();
  gone_ = true;
}

// With calls waiting, the sessions may still hold their replies. Reading those to their end marks the peer dead too.
void Pairing::check_alive() {
  if (!client_.busy() && session() && session()->page() && !session()->page()->alive()) mark_dead(owner_gone());
}

void Pairing::watch_deadlines() {
  watched_since_tick_ = true;
  if (!std::exchange(ticking_, true)) endpoint().ticker().add(peer_.share(static_cast<Ticker::Client&>(*this)));
}

bool Pairing::tick(const Tick& tick) {
  const std::scoped_lock lock(peer_.mutex());
  fabric_calls_.check_progress(tick.now);
  const bool busy = events_.on_tick(tick) || client_.busy();
  // One more tick follows the last work, or else a stream of short transfers would wake the ticker for each.
  ticking_ = std::exchange(watched_since_tick_, false) || busy;
  return ticking_;
}

void Pairing::flush() {
  for (const SessionPair* pair : {&std::as_const(sessions_), &fabric_calls_.sessions()}) {
    for (const auto& session : pair->both()) {
      if (session && session->ready()) session->flush_now();
    }
  }
}

void Pairing::say_goodbye() {
  for (const auto& session : sessions_.both()) {
    if (!session || !session->ready()) continue;
    server_.repeat_fabric_replies(*session);  // The goodbye could overtake them.
    session->send(FrameKind::goodbye, {});
  }
  flush();
}

void Pairing::shut_down() {
  shut_down_ = true;
  mark_dead({Fault::cancelled, "the endpoint was closed"});
  server_.clear();
}

}  // namespace crossdock
