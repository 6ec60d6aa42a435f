#include "engine/control/session.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>

#include "engine/os/log.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxFrameBytes = 256 << 20;  // Enough for the grant of a ticket with the most segments.
constexpr std::size_t kMaxBacklog = 1 << 30;
constexpr int kFramesPerStep = 256;
// The other side may have a longer timeout than ours, and a slow network.
constexpr Duration kLeastHandshakeTimeout = 10s;

}  // namespace

Instant handshake_deadline(const Settings& settings, Instant began) {
  return began + std::max(settings.timeout, kLeastHandshakeTimeout);
}

SessionInfo SessionInfo::from_handshake(const EndpointInfo& endpoint, Incarnation incarnation, bool local,
                                        const os::Fd& socket, const Frame& received) {
  SessionInfo info{{.incarnation = incarnation,
                    .local = local,
                    .same_kernel = !endpoint.boot_id.empty() && endpoint.boot_id == os::boot_id(),
                    .address = os::Address::parse(endpoint.address, false),
                    .local_address = local_address_of(incarnation),
                    .transports = endpoint.transports}};
  if (!local) return info;
  if (received.descriptors.size() != 1) throw Malformed("the control page is missing");
  info.peer.pid = os::peer_pid(socket);
  info.peer.same_process = info.peer.pid == getpid();
  info.page = std::make_shared<PeerPage>(received.descriptors[0], info.peer.pid);
  return info;
}

void queue_greeting(FramedStream& stream, const LocalEndpoint& endpoint, bool local, FrameKind kind,
                    std::string_view body) {
  std::vector<os::Fd> page;
  if (local) page.push_back(endpoint.page()->file().duplicate());
  const std::string bytes = preamble() + frame(kind, body, page.size());
  stream.queue(bytes, std::move(page));
}

void check_ping(Frame& ping, Incarnation ours) {
  if (ping.body.get<Incarnation>() != ours) throw Malformed("a ping is for another endpoint");
  ping.body.finish();
}

Session::Session(const LocalEndpoint& endpoint, PeerState& peer, SessionHandler& handler, Instant when)
    : Task(peer.context().loop),
      endpoint_(endpoint),
      peer_(peer.shared_from_this()),
      handler_(handler),
      dialled_(true),
      created_(when),
      ready_(false) {}

Session::Session(const LocalEndpoint& endpoint, PeerState& peer, SessionHandler& handler, FramedStream stream,
                 SessionInfo info)
    : Task(peer.context().loop),
      endpoint_(endpoint),
      peer_(peer.shared_from_this()),
      handler_(handler),
      dialled_(false),
      created_(Clock::now()),
      stream_(std::move(stream)),
      info_(std::move(info)),
      last_heard_(created_),
      ready_(true) {}

void Session::send(FrameKind kind, std::string_view head, std::string rest, std::vector<os::Fd> descriptors) {
  if (closed_ || !stream_) return;
  std::string bytes = frame_header(kind, head.size() + rest.size(), descriptors.size()).append(head);
  stream_->queue(std::move(bytes), std::move(descriptors));
  if (!rest.empty()) stream_->queue(std::move(rest));
  if (in_step_) return;
  backlog() <= kInlineBytes ? flush_now() : wake();
}

void Session::flush_now() {
  if (closed_ || backlog() == 0) return;
  try {
    stream_->flush();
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
  try {
    if (const std::optional<os::Next> next = exchange_frames()) return *next;
  } catch (const std::exception& error) {
    const std::scoped_lock lock(peer_->mutex());
    if (!closed_) handler_.on_failure(*this, error);
  }
  const std::scoped_lock lock(peer_->mutex());
  stream_.reset();
  return os::Next::finished();
}

std::optional<os::Next> Session::exchange_frames() {
  {
    const std::scoped_lock lock(peer_->mutex());
    if (closed_) return {};
    if (!stream_ && Clock::now() < created_) return os::Next::at(created_);
    if (!stream_) dial();
    in_step_ = true;
  }
  const std::uint64_t received_before = stream_->bytes_received();
  for (int frames = 0;; ++frames) {
    const bool has_turn = frames < kFramesPerStep;
    std::optional<Frame> received;
    if (has_turn) received = stream_->receive(ready_ ? kMaxFrameBytes : kMaxHandshakeBytes, false);
    const std::scoped_lock lock(peer_->mutex());
    if (closed_) return {};
    if (!received) {
      if (ready_ && stream_->bytes_received() > received_before) on_input();
      return flush(!has_turn);
    }
    ready_ ? on_frame(*received) : on_handshake_reply(*received);
    if (closed_) return {};
  }
}

os::Next Session::flush(bool more_input) {
  try {
    stream_->flush();
    if (ready_) handler_.on_writable(*this);
    stream_->flush();
  } catch (const os::SystemError&) {
    // The peer may have sent replies before it closed the connection, so one more read must come up empty.
    const bool failed_before = std::exchange(write_failed_, true);
    if (!ready_ || (failed_before && !more_input)) throw;
    more_input = true;
  }
  in_step_ = false;
  if (backlog() > kMaxBacklog) throw Error(Fault::limit_exceeded, "it calls, and doesn't read the answers");
  if (more_input) return os::Next::again();
  const Instant deadline = ready_ ? kNever : handshake_deadline(endpoint_.settings(), created_);
  if (!ready_ && Clock::now() >= deadline) throw Error(Fault::timeout, "the handshake got no answer");
  return {.fd = stream_->socket().get(), .events = backlog() > 0 ? EPOLLIN | EPOLLOUT : EPOLLIN, .until = deadline};
}

void Session::dial() {
  if (endpoint_.backends().use_local_sockets()) {
    try {
      stream_.emplace(local_address_of(peer_->incarnation()).dial());
      info_.peer.local = true;
    } catch (const os::SystemError& error) {
      if (error.number() == EAGAIN) throw;  // The peer is on this host, and is busy.
    }
  }
  if (!stream_) stream_.emplace(os::Address::parse(peer_->address(), false).dial());
  const Hello hello = handler_.make_hello();
  shown_ = hello.tickets;
  queue_greeting(*stream_, endpoint_, info_.peer.local, FrameKind::hello, hello.encode());
  stream_->flush();
}

void Session::on_handshake_reply(Frame& received) {
  if (received.kind == FrameKind::refusal) {
    return handler_.on_refusal(*this, read_error(received.body, received.body.get<Fault>()), shown_);
  }
  if (received.kind != FrameKind::welcome) throw Malformed("expected a welcome");
  const EndpointInfo theirs = EndpointInfo::read(received.body);
  info_ = SessionInfo::from_handshake(theirs, peer_->incarnation(), info_.peer.local, stream_->socket(), received);
  info_.peer.address = os::Address::parse(peer_->address(), false);
  // The dialler makes this check, because the reasons then reach the user who can act on them.
  endpoint_.backends().require_reach(info_.peer);
  ready_ = true;
  handler_.on_welcome(self(), theirs.key);
}

void Session::on_frame(Frame& received) {
  switch (received.kind) {
    case FrameKind::ping:
      check_ping(received, endpoint_.incarnation());
      return send(FrameKind::pong, {});
    case FrameKind::pong:
      return received.body.finish();
    case FrameKind::progress:
      received.body.finish();
      return handler_.on_progress(Clock::now());
    default:
      return handler_.on_frame(self(), received);
  }
}

// A frame that takes long to arrive holds up the calls of both sides, so its growth counts as their progress.
void Session::on_input() {
  last_heard_ = Clock::now();
  if (!stream_->in_mid_frame()) return progress_reports_.reset();
  handler_.on_progress(last_heard_);
  if (progress_reports_.due(last_heard_)) send(FrameKind::progress, {});
}

}  // namespace crossdock
