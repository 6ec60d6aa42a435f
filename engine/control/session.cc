#include "engine/control/session.h"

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

SessionInfo SessionInfo::from_handshake(const Settings& ours, const EndpointInfo& theirs, Incarnation incarnation,
                                        bool local, const os::Fd& socket, const Frame& received) {
  os::Address::parse_list(theirs.addresses, false);
  SessionInfo info{.peer = {.incarnation = incarnation,
                            .local = local,
                            .same_kernel = !theirs.boot_id.empty() && theirs.boot_id == os::boot_id(),
                            .encrypts_data = ours.encrypt || theirs.encrypts_data,
                            .allows_compression = ours.compress.value_or(true) && theirs.allows_compression,
                            .transports = theirs.transports},
                   .transport = local ? "shm" : "tcp"};
  if (!local) return info;
  if (received.descriptors.size() != 1) throw Malformed("the control page is missing");
  info.peer.pid = os::peer_pid(socket);
  info.peer.same_process = info.peer.pid == getpid();
  info.page = std::make_shared<PeerPage>(received.descriptors[0], info.peer.pid);
  return info;
}

void queue_endpoint_info(FramedStream& stream, FrameKind kind, const LocalEndpoint& endpoint, const Key& key,
                         bool local) {
  std::vector<os::Fd> page;
  if (local) page.push_back(endpoint.page()->file().duplicate());
  std::string bytes = frame(kind, endpoint.info(key).encode(), page.size());
  stream.queue(std::move(bytes), std::move(page));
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
    if (!stream_) {
      stream_.emplace(handler_.dial(info_));
      stream_->flush();
    }
    in_step_ = true;
  }
  const std::uint64_t received_before = stream_->bytes_received();
  for (int frames = 0;; ++frames) {
    const bool has_turn = frames < kFramesPerStep;
    std::optional<Frame> received;
    if (has_turn) received = stream_->receive(ready_ ? kMaxFrameBytes : kMaxHandshakeBytes, !stream_->encrypted());
    const std::scoped_lock lock(peer_->mutex());
    if (closed_) return {};
    if (!received) {
      if (ready_ && stream_->bytes_received() > received_before) on_input();
      return flush(!has_turn);
    }
    ready_ ? on_frame(*received) : handler_.on_handshake_frame(self(), *received, *stream_);
    if (closed_) return {};
  }
}

os::Next Session::flush(bool more_input) {
  os::Next next;
  try {
    stream_->flush();
    if (ready_) handler_.on_writable(*this);
    stream_->flush();
    if (!more_input) next = stream_->await();
  } catch (const os::SystemError&) {
    // The peer may have sent replies before it closed the connection, so one more read must come up empty.
    const bool failed_before = std::exchange(write_failed_, true);
    if (!ready_ || (failed_before && !more_input)) throw;
    more_input = true;
  }
  in_step_ = false;
  if (backlog() > kMaxBacklog) throw Error(Fault::limit_exceeded, "it calls, and doesn't read the answers");
  if (more_input) return os::Next::again();
  if (Clock::now() >= deadline()) throw Error(Fault::timeout, ready_ ? "it is idle" : "the handshake got no answer");
  next.until = std::min(next.until, deadline());
  return next;
}

Instant Session::deadline() const {
  if (!ready_) return handshake_deadline(endpoint_.settings(), created_);
  return info_.idle_limit ? last_heard_ + *info_.idle_limit : kNever;
}

void Session::mark_ready(SessionInfo info) {
  info_ = std::move(info);
  last_heard_ = Clock::now();
  ready_ = true;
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
