#include "engine/control/session.h"

#include <sys/epoll.h>
#include <unistd.h>

#include "engine/endpoint/engine.h"
#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxHandshakeBytes = 4096;
constexpr std::size_t kMaxFrameBytes = 256 << 20;  // the grant of a ticket with the most segments
constexpr std::size_t kMaxBacklog = 1 << 30;
constexpr int kFramesPerStep = 256;
// A dialler may have a longer timeout than ours, and a slow network.
constexpr Duration kLeastPatienceForStrangers = 10s;

bool is_refused(const std::exception& error) {
  const auto* system = dynamic_cast<const os::SystemError*>(&error);
  return system && system->number() == ECONNREFUSED;
}

bool is_shortage(const std::exception& error) {
  const auto* system = dynamic_cast<const os::SystemError*>(&error);
  return system && (system->number() == EMFILE || system->number() == ENFILE || system->number() == ENOMEM);
}

}  // namespace

Session::Session(Core& core, os::Fd accepted, bool local)
    : Task(core.loop), core_(core), channel_(std::move(accepted)), born_(Clock::now()), dialled_(false) {
  acquaintance_.local = local;
}

Session::Session(Core& core, std::shared_ptr<PeerState> peer, Instant when)
    : Task(core.loop), core_(core), peer_(std::move(peer)), born_(when), dialled_(true) {}

void Session::send(FrameKind kind, std::string_view body, std::vector<os::Fd> descriptors) {
  if (closed_ || !channel_) return;
  std::string bytes = frame(kind, body, descriptors.size());
  channel_->queue(std::move(bytes), std::move(descriptors));
  if (in_step_) return;
  try {
    if (backlog() <= kInlineBytes) channel_->flush();
  } catch (const Error& error) {
    log(LogLevel::debug, error.what());
  }
  if (backlog() > 0) wake();
}

void Session::close() {
  closed_ = true;
  wake();
}

os::Next Session::step() {
  const std::scoped_lock lock(core_.mutex);
  os::Next next;
  in_step_ = true;
  try {
    if (!closed_) next = converse();
  } catch (const std::exception& error) {
    if (!closed_) on_failure(error);
  }
  in_step_ = false;
  if (!closed_) return next;
  channel_.reset();
  return os::Next::finished();
}

os::Next Session::converse() {
  if (!channel_) {
    if (Clock::now() < born_) return os::Next::at(born_);
    dial();
  }
  const std::uint64_t received_before = channel_->bytes_received();
  int frames = 0;
  for (; frames < kFramesPerStep && !closed_; ++frames) {
    std::optional<Frame> received = channel_->receive(ready_ ? kMaxFrameBytes : kMaxHandshakeBytes, !peer_);
    if (!received) break;
    if (ready_) {
      on_frame(*received);
    } else {
      dialled_ ? on_reply(*received) : on_stranger(*received);
    }
  }
  if (closed_) return {};
  if (ready_ && channel_->bytes_received() > received_before) on_input();
  channel_->flush();
  if (ready_ && peer_->session.get() == this) peer_->calls.pump();
  channel_->flush();
  if (backlog() > kMaxBacklog) throw Error(Fault::limit_exceeded, "it calls, and doesn't read the answers");
  if (frames == kFramesPerStep) return os::Next::again();

  const Instant deadline = ready_ ? kNever : born_ + std::max(core_.settings.timeout, kLeastPatienceForStrangers);
  if (Clock::now() >= deadline) throw Error(Fault::timeout, "the handshake got no answer");
  return {.fd = channel_->socket().get(), .events = backlog() > 0 ? EPOLLIN | EPOLLOUT : EPOLLIN, .until = deadline};
}

void Session::dial() {
  if (core_.uses_local_sockets) {
    try {
      channel_.emplace(local_address_of(peer_->incarnation).dial());
      acquaintance_.local = true;
    } catch (const os::SystemError& error) {
      if (error.number() == EAGAIN) throw;  // it is here, and busy
    }
  }
  if (!channel_) channel_.emplace(os::Address::parse(peer_->address, false).dial());
  shown_ = Router::introductions(*peer_);
  const Hello hello{core_.incarnation, peer_->incarnation, peer_->their_key, shown_, core_.card_for(*peer_)};
  greet(FrameKind::hello, hello.encode());
}

void Session::greet(FrameKind kind, std::string_view body) {
  std::vector<os::Fd> page;
  if (acquaintance_.local && kind != FrameKind::refusal) page.push_back(core_.page->file().duplicate());
  const std::string bytes = preamble() + frame(kind, body, page.size());
  channel_->queue(bytes, std::move(page));
  greeted_ = true;
  channel_->flush();
}

void Session::refuse(const Error& error) {
  Writer out;
  write_error(out, error);
  greet(FrameKind::refusal, out.bytes());
}

void Session::on_stranger(Frame& received) {
  if (received.kind == FrameKind::connection_hello) {
    core_.connections.admit_lane(ConnectionHello::read(received.body), channel_->release(), received.descriptors);
    core_.connections.dismiss(*this);
    return;
  }
  if (received.kind == FrameKind::ping) {
    channel_->queue(preamble());
    on_ping(received);
    channel_->flush();
    core_.connections.dismiss(*this);
    return;
  }
  if (received.kind != FrameKind::hello) throw Malformed("expected a hello");
  const Hello hello = Hello::read(received.body);
  try {
    on_hello(hello, received);
  } catch (const Error& error) {
    refuse(error);
    throw;
  }
  Writer out;
  core_.card_for(*peer_).write(out);
  greet(FrameKind::welcome, out.bytes());
  ready_ = true;
  core_.connections.established(self(), hello.card.key);
}

void Session::on_hello(const Hello& hello, const Frame& received) {
  if (hello.to != core_.incarnation) {
    throw Error(Fault::access_denied, "the ticket is from before a restart; ask the new process for a new one");
  }
  const std::shared_ptr<PeerState> known = core_.connections.find(hello.from);
  if (!(known && known->our_key == hello.pairing)) {
    if (hello.tickets.empty()) {
      throw Error(Fault::access_denied, "it doesn't know this endpoint; open a valid ticket of its own first");
    }
    const auto is_valid = [this](const Credential& ticket) { return core_.exports.find(ticket) != nullptr; };
    if (std::ranges::none_of(hello.tickets, is_valid)) throw revoked_ticket();
  }
  core_.connections.require_room();
  meet(hello.card, hello.from, received);
  peer_ = core_.connections.peer(hello.from, hello.card.name, hello.card.address);
}

void Session::on_reply(Frame& received) {
  if (received.kind == FrameKind::refusal) {
    const Error error = read_error(received.body, received.body.get<Fault>());
    if (error.fault() == Fault::failed) {
      return core_.connections.failed(*this, {Fault::failed, fmt::format("it could not admit us: {}", error.what())});
    }
    if (error.fault() != Fault::access_denied) return core_.connections.failed(*this, error);
    // The tickets that were shown don't stand for the others.
    for (const Credential& ticket : shown_) core_.router.deny(*peer_, ticket.id, error);
    peer_->refused_ticket = true;
    peer_->imported = std::max(peer_->imported, Clock::now());
    const bool has_more = !Router::introductions(*peer_).empty();
    has_more ? core_.connections.broken(*this, error.what(), {}) : core_.connections.failed(*this, error);
    return;
  }
  if (received.kind != FrameKind::welcome) throw Malformed("expected a welcome");
  const EndpointInfo card = EndpointInfo::read(received.body);
  meet(card, peer_->incarnation, received);
  acquaintance_.address = os::Address::parse(peer_->address, false);
  ready_ = true;
  core_.connections.established(self(), card.key);
}

void Session::meet(const EndpointInfo& card, Incarnation incarnation, const Frame& received) {
  acquaintance_.address = os::Address::parse(card.address, false);
  acquaintance_.incarnation = incarnation;
  acquaintance_.local_address = local_address_of(incarnation);
  acquaintance_.transports = card.transports;
  acquaintance_.same_kernel = !card.boot_id.empty() && card.boot_id == os::boot_id();
  if (acquaintance_.local) {
    if (received.descriptors.size() != 1) throw Malformed("the control page is missing");
    acquaintance_.pid = os::peer_pid(channel_->socket());
    acquaintance_.same_process = acquaintance_.pid == getpid();
    page_ = std::make_shared<PeerPage>(received.descriptors[0], acquaintance_.pid);
  }
  // The dialler judges, since the reasons then reach the user who can act on them.
  if (dialled_) core_.router.require_common_transport(acquaintance_);
}

void Session::on_frame(Frame& received) {
  switch (received.kind) {
    case FrameKind::call:
      core_.service.on_call(self(), received.body);
      break;
    case FrameKind::answer:
      peer_->calls.on_answer(*this, received);
      break;
    case FrameKind::forget:
      core_.router.forget(*peer_, received.body.get<BufferId>());
      received.body.finish();
      break;
    case FrameKind::ping:
      on_ping(received);
      break;
    case FrameKind::pong:
      received.body.finish();
      break;
    case FrameKind::progress:
      received.body.finish();
      peer_->calls.note_progress(Clock::now());
      break;
    case FrameKind::goodbye:
      core_.connections.bury(peer_, {Fault::peer_lost, "it has closed its endpoint"});
      break;
    default:
      throw Malformed("an unknown kind of frame");
  }
}

void Session::on_ping(Frame& received) {
  if (received.body.get<Incarnation>() != core_.incarnation) throw Malformed("a ping is for another endpoint");
  received.body.finish();
  send(FrameKind::pong, {});
}

// A frame that takes long to arrive holds up the calls of both sides, so its growth is their progress.
void Session::on_input() {
  last_heard_ = Clock::now();
  if (!channel_->in_mid_frame()) return reports_.reset();
  peer_->calls.note_progress(last_heard_);
  if (reports_.due(last_heard_)) send(FrameKind::progress, {});
}

void Session::on_failure(const std::exception& error) {
  const bool wrong_version = dynamic_cast<const WrongVersion*>(&error) != nullptr;
  if (is_shortage(error)) {
    core_.connections.warn_of_shortage(error);
    try {
      if (!dialled_ && !greeted_) refuse(as_error(error));
    } catch (const Error& unsent) {
      log(LogLevel::debug, unsent.what());
    }
  }
  if (!peer_) {
    log(wrong_version ? LogLevel::warning : LogLevel::debug, fmt::format("refused a connection: {}", error.what()));
    if (wrong_version) ::send(channel_->socket().get(), preamble().data(), preamble().size(), MSG_NOSIGNAL);
    channel_->skip_input();
    core_.connections.dismiss(*this);
  } else if (is_refused(error)) {
    core_.connections.failed(
        *this, {Fault::peer_lost, fmt::format("nothing listens at {}; its process has ended, or closed its endpoint",
                                              printable(peer_->address))});
  } else if (as_error(error).fault() == Fault::no_route) {
    core_.connections.failed(*this, as_error(error));
  } else if (dynamic_cast<const Malformed*>(&error)) {
    core_.connections.failed(*this,
                             {Fault::peer_lost, fmt::format("at {}, {}", printable(peer_->address), error.what())});
  } else {
    core_.connections.broken(*this, error.what(), ready_ ? 0ms : 20ms);
  }
}

}  // namespace crossdock
