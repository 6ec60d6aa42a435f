#include "engine/control/peer_table.h"

#include <sys/epoll.h>

#include "crossdock/limits.h"
#include "engine/endpoint/engine.h"
#include "engine/initiator/failover.h"
#include "engine/os/interfaces.h"
#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/stream/server_connection.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxDormant = 4096;
constexpr std::size_t kMaxWarnings = 256;
// Few enough that each gets a step before a flood of later ones can push it out.
constexpr int kAcceptsPerStep = 16;

}  // namespace

PeerState::PeerState(std::shared_ptr<Core> endpoint, Incarnation its_incarnation, std::string its_name,
                     std::string its_address)
    : core(std::move(endpoint)),
      incarnation(its_incarnation),
      name(std::move(its_name)),
      address(std::move(its_address)),
      our_key(os::random<Key>()),
      epoch(core->next_number()) {}

PeerState::~PeerState() = default;

void PeerState::warn(const std::string& warning) {
  if (warnings.size() < kMaxWarnings && warnings.insert(warning).second) log(LogLevel::warning, warning);
}

std::string Connections::listen(const std::string& where) {
  os::Fd socket = os::Address::parse(where.empty() ? os::default_host() : where, true).listen();
  const os::Address bound = os::Address::of(socket);
  start_listener(std::move(socket), false);
  if (core_.uses_local_sockets) start_listener(local_address_of(core_.incarnation).listen(), true);
  if (!bound.is_wildcard()) return bound.text();
  return os::Address::parse(fmt::format("[{}]:{}", os::default_host(!bound.is_ipv6()), bound.port()), false).text();
}

void Connections::start_listener(os::Fd socket, bool local) {
  const auto owned = std::make_shared<os::Fd>(std::move(socket));
  std::make_shared<os::FunctionTask>(core_.loop, [this, owned, local] {
    return accept_waiting(*owned, local);
  })->wake();
}

os::Next Connections::accept_waiting(const os::Fd& socket, bool local) {
  const std::scoped_lock lock(core_.mutex);
  for (int count = 0; count < kAcceptsPerStep; ++count) {
    os::Fd accepted;
    try {
      accepted = os::accept(socket);
    } catch (const os::SystemError& error) {
      // The kernel looks for a descriptor before it looks for a connection, so perhaps none is waiting.
      if (count > 0) return {.fd = socket.get(), .events = EPOLLIN};
      // Out of descriptors. A stranger's is the one to give up.
      const bool freed = !strangers_.empty();
      if (freed) dismiss(*strangers_.front());
      warn_of_shortage(error);
      return os::Next::at(Clock::now() + (freed ? 1ms : 1s));
    }
    if (!accepted) return {.fd = socket.get(), .events = EPOLLIN};
    if (strangers_.size() == limits::kHandshakes) dismiss(*strangers_.front());
    strangers_.push_back(std::make_shared<Session>(core_, std::move(accepted), local));
    strangers_.back()->wake();
  }
  return os::Next::again();
}

void Connections::dismiss(Session& stranger) {
  stranger.close();
  std::erase_if(strangers_, [&](const auto& session) { return session.get() == &stranger; });
}

std::shared_ptr<PeerState> Connections::find(Incarnation incarnation) const {
  const auto found = peers_.find(incarnation);
  return found == peers_.end() ? nullptr : found->second.lock();
}

std::shared_ptr<PeerState> Connections::peer(Incarnation incarnation, const std::string& name,
                                             const std::string& address) {
  if (std::shared_ptr<PeerState> known = find(incarnation)) return known;
  if (peers_.size() > 2 * peers_after_sweep_) {
    std::erase_if(peers_, [](const auto& entry) { return entry.second.expired(); });
    peers_after_sweep_ = peers_.size();
  }
  auto made = std::make_shared<PeerState>(core_.shared_from_this(), incarnation, name, address);
  peers_[incarnation] = made;
  return made;
}

std::vector<std::shared_ptr<PeerState>> Connections::peers() const {
  std::vector<std::shared_ptr<PeerState>> all;
  for (const auto& [incarnation, weak] : peers_) {
    if (auto peer = weak.lock()) all.push_back(std::move(peer));
  }
  return all;
}

void Connections::count(Stats& stats) const {
  stats.reconnects = reconnects_;
  stats.connections = accepted_ + strangers_.size();
  for (const auto& peer : peers()) {
    stats.peers += peer->session ? 1U : 0U;
    stats.connections += peer->outgoing ? 1U : 0U;
    stats.connections += peer->rails.count();
    for (const auto& [key, link] : peer->links) stats.connections += link->connections();
    for (const auto& [key, choice] : peer->choices) stats.mappings += choice->route.mapping ? 1U : 0U;
  }
}

void Connections::connect(PeerState& peer, Duration delay) {
  if (peer.session || peer.outgoing) return;
  peer.outgoing = std::make_shared<Session>(core_, peer.shared_from_this(), Clock::now() + delay);
  peer.outgoing->wake();
}

void Connections::require_room() const {
  if (accepted_ >= limits::kConnections) {
    throw Error(Fault::limit_exceeded,
                fmt::format("it has {} connections, which is the limit", group_digits(limits::kConnections)));
  }
}

void Connections::warn_of_shortage(const std::exception& error) {
  if (Clock::now() < next_warning_) return;
  next_warning_ = Clock::now() + 10s;
  log(LogLevel::warning, fmt::format("a connection failed: {}", error.what()));
}

void Connections::established(const std::shared_ptr<Session>& session, const Key& their_key) {
  PeerState& peer = *session->peer();
  if (!session->dialled()) {
    std::erase(strangers_, session);
    if (peer.incoming) drop(*peer.incoming);  // it dials only once it has given that one up
    peer.incoming = session;
    ++accepted_;
  }
  set_dormant(peer, false);
  peer.acquaintance = session->acquaintance();
  peer.trouble.clear();
  peer.refused_ticket = false;
  if (peer.their_key && peer.their_key != their_key) {
    peer.calls.fail_unrepeatable({Fault::peer_lost, "the connection was down for so long that it forgot us"});
  }
  if (!peer.session) {
    reconnects_ += peer.their_key ? 1U : 0U;
    peer.session = session;
    peer.calls.resend();
  }
  peer.their_key = their_key;
  core_.changed.notify_all();
}

void Connections::admit_lane(const ConnectionHello& hello, os::Fd socket, std::span<const os::Fd> descriptors) {
  const std::shared_ptr<PeerState> peer = find(hello.from);
  Backend* backend = core_.backend_named(hello.transport);
  if (!peer || peer->our_key != hello.pairing || hello.epoch <= peer->fenced_epoch || !backend) return;
  require_room();
  peer->connections.push_back(std::make_shared<ServerConnection>(
      peer, hello, backend->accept(peer->acquaintance.value(), std::move(socket), descriptors)));
  peer->connections.back()->wake();
  ++accepted_;
}

void Connections::lane_ended(PeerState& peer, const ServerConnection& connection) {
  accepted_ -= std::erase_if(peer.connections, [&](const auto& other) { return other.get() == &connection; });
}

void Connections::drop(Session& session) {
  const std::shared_ptr<PeerState> peer = session.peer();
  const bool was_ready = session.ready();
  const auto alive = session.shared_from_this();
  session.close();
  if (peer->outgoing.get() == &session) peer->outgoing.reset();
  if (peer->incoming.get() == &session) {
    peer->incoming.reset();
    --accepted_;
  }
  if (peer->session.get() == &session) {
    peer->session = peer->outgoing && peer->outgoing->ready() ? peer->outgoing : peer->incoming;
    if (peer->session) peer->calls.resend();
  }
  // News of freed buffers and revoked tickets may have been lost with it.
  if (was_ready) {
    core_.router.drop_grants(*peer);
    // It gets new rails only over a new connection, having dropped its own grants.
    peer->rails.close(core_);
  }
  if (!peer->session && peer->their_key && !peer->departed) set_dormant(*peer, true);
  core_.changed.notify_all();
}

void Connections::set_dormant(PeerState& peer, bool dormant) {
  const std::shared_ptr<PeerState> alive = peer.shared_from_this();
  if (peer.dormant) dormant_.erase(*peer.dormant);
  peer.dormant.reset();
  if (dormant) peer.dormant = dormant_.insert(dormant_.end(), alive);
  if (dormant_.size() > kMaxDormant) set_dormant(*dormant_.front(), false);
}

void Connections::broken(Session& session, const std::string& why, Duration delay) {
  const std::shared_ptr<PeerState>& peer = session.peer();
  if (session.ready() && session.page() && !session.page()->alive()) return bury(peer, owner_gone());
  log(LogLevel::debug, fmt::format("lost a connection to {}: {}", peer->label(), why));
  peer->trouble = why;
  dismiss(session);
  drop(session);
  if (peer->calls.busy()) connect(*peer, delay);
}

void Connections::failed(Session& session, const Error& error) {
  const std::shared_ptr<PeerState>& peer = session.peer();
  dismiss(session);
  drop(session);
  // It may have dialled us meanwhile, from where we can't dial it.
  if (!peer->session) lose(peer, error);
}

void Connections::reconnect(PeerState& peer, Instant time) {
  for (const auto& session : {peer.outgoing, peer.incoming}) {
    if (session && session->born() < time) drop(*session);
  }
  if (peer.calls.busy()) connect(peer);
}

void Connections::lose(const std::shared_ptr<PeerState>& peer, const Error& error) {
  peer->trouble = error.what();
  core_.transfers.fail_all(core_.transfers.users_of(peer.get()), error);
  peer->calls.fail_all(error);
  interrupt_links(*peer);
  reconnect(*peer, kNever);
}

void Connections::bury(const std::shared_ptr<PeerState>& peer, const Error& error) {
  peer->departed = true;
  set_dormant(*peer, false);
  for (const auto& connection : peer->connections) connection->stop();
  lose(peer, error);
}

void Connections::check_pulse(const std::shared_ptr<PeerState>& peer) {
  if (peer->session && peer->session->page() && !peer->session->page()->alive()) bury(peer, owner_gone());
}

void Connections::say_goodbye() {
  for (const auto& peer : peers()) {
    if (peer->session) peer->session->send(FrameKind::goodbye, {});
  }
}

void Connections::clear() {
  for (const auto& peer : peers()) {
    core_.router.drop_grants(*peer);  // or a search that fails would start the next, and dial
    bury(peer, {Fault::cancelled, "the endpoint was closed"});
    peer->connections.clear();
    peer->parked.clear();
    peer->links.clear();
  }
  strangers_.clear();
  accepted_ = 0;
}

}  // namespace crossdock
