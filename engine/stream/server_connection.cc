#include "engine/stream/server_connection.h"

#include "engine/compression/frame.h"
#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxQueuedReplies = 2 * kMaxQueueDepth;

Layout read_patterns(const SliceRequest& request, std::string_view bytes) {
  Reader in(bytes);
  Layout wanted;
  for (std::size_t left = request.patterns; left > 0; --left) {
    wanted.append(in.pattern());
    if (wanted.nbytes() > request.nbytes || wanted.runs() > kMaxSliceRuns) throw Malformed("a slice is too large");
  }
  in.finish();
  if (wanted.nbytes() != request.nbytes) throw Malformed("a slice's lengths disagree");
  return wanted;
}

}  // namespace

ServerConnection::ServerConnection(PeerState& peer, ServerHost& host, const ConnectionHello& hello,
                                   const Key& pairing_key, std::unique_ptr<Stream> stream, ConnectionBudget* budget)
    : Connection(peer, hello.kind, budget), host_(host), epoch_(hello.epoch), handles_(hello.handles(pairing_key)) {
  attach(std::move(stream));
  // The next small request often follows the reply at once, and waking a thread would double its latency.
  if (hello.kind == ConnectionKind::express) spin_time_ = 50us;
}

bool ServerConnection::wants_input() const { return incoming_ || send_queue_.size() < kMaxQueuedReplies; }

void ServerConnection::process() {
  enter_budget(&host_);
  // Only the holder knows when no request is on its way, so it is the one to close.
  if (is_closing() && !std::exchange(has_asked_to_close_, true))
    send_queue_.push_back({encoded(SliceReply{SliceStatus::closing}), Payload()});
  while (wants_input() && (incoming_ || read_request())) {
    if (!incoming_) continue;
    if (!incoming_->receive(input())) break;
    const bool refused = status_ != SliceStatus::done;
    send_queue_.push_back({encoded(SliceReply{status_}), refused ? Payload() : std::move(*incoming_), true});
    incoming_.reset();
  }
  report_progress();
}

void ServerConnection::report_progress() {
  if (!send_queue_.empty()) progress_timer_.reset();  // A reply shows progress too.
  if (input().received_in_step() == 0 || (!incoming_ && input().buffered() == 0)) return;
  if (progress_timer_.due(Clock::now()))
    send_queue_.push_back({encoded(SliceReply{SliceStatus::receiving}), Payload()});
}

bool ServerConnection::read_request() {
  const std::optional<std::string_view> header = input().peek(sizeof(SliceRequest));
  if (!header) return false;
  const auto request = Reader(*header).get<SliceRequest>();
  const bool writes = request.action == static_cast<int>(Action::write);
  if (!writes && request.action != static_cast<int>(Action::read)) throw Malformed("an unknown request");
  if (request.nbytes > kMaxSliceBytes || request.pattern_bytes > kMaxPatternBytes)
    throw Malformed("a slice is too large");
  if (request.frame_bytes > (input().side_channel() ? 0 : compression::max_frame_bytes(request.nbytes)))
    throw Malformed("a slice's frame is too large");
  const std::optional<std::string_view> with_patterns = input().peek(sizeof request + request.pattern_bytes);
  if (!with_patterns) return false;
  const Layout wanted = read_patterns(request, with_patterns->substr(sizeof request));
  input().consume(with_patterns->size());

  Payload payload = resolve(request, wanted);
  if (writes) {
    incoming_.emplace(std::move(payload));
    if (request.frame_bytes > 0) incoming_->expect_frame(request.frame_bytes);
  } else if (status_ == SliceStatus::done) {
    if (peer_->context().settings.compress.value_or(true)) payload.allow_frame(request.frame_bytes);
    send_queue_.push_back({encoded(SliceReply{status_, request.nbytes}), std::move(payload)});
  } else {
    send_queue_.push_back({encoded(SliceReply{status_}), Payload()});
  }
  return true;
}

Payload ServerConnection::resolve(const SliceRequest& request, const Layout& wanted) {
  const auto refuse = [&](SliceStatus status) {
    status_ = status;
    return Payload(request.nbytes);
  };
  std::shared_ptr<ExportedMemory> exported;
  try {
    const bool writes = request.action == static_cast<int>(Action::write);
    exported = host_.admit(request.handle, handles_, writes ? Access::write : Access::read);
  } catch (const Error&) {
    return refuse(denial());
  }

  Layout memory;
  for (const Pattern& pattern : wanted.patterns()) {
    if (pattern.high > exported->layout.nbytes()) return refuse(SliceStatus::out_of_range);
    memory.append_selection(exported->layout, pattern, kMaxSliceBytes);
  }
  if (memory.nbytes() == 0) return refuse(SliceStatus::out_of_range);
  // A slice must lie wholly in host memory, or wholly on one GPU.
  const auto place_of = [&](const Pattern& pattern) {
    const Place place = exported->places[pattern.tag];
    return place.on_gpu() ? place : Place{};
  };
  const Place place = place_of(memory.patterns().front());
  if (!std::ranges::all_of(memory.patterns(), [&](const Pattern& pattern) { return place_of(pattern) == place; })) {
    return refuse(SliceStatus::out_of_range);
  }
  if (input().side_channel() && !place.on_gpu()) return refuse(SliceStatus::out_of_range);
  status_ = SliceStatus::done;
  return {peer_->context(), std::move(memory), place, AccessGuard::enter({exported, &exported->guard}, this)};
}

void ServerConnection::announce_frame(std::size_t position) {
  Message& message = send_queue_[position];
  message.header = encoded(SliceReply{SliceStatus::done, static_cast<std::uint32_t>(message.payload.frame_bytes())});
}

std::string ServerConnection::replacement_header(const Message& message) {
  if (message.payload.damaged()) return encoded(SliceReply{SliceStatus::damaged});
  const std::string& failure = message.payload.failure();
  if (!failure.empty()) log(LogLevel::error, fmt::format("cannot serve {}: {}", peer_->label(), failure));
  return encoded(SliceReply{failure.empty() ? denial() : SliceStatus::failed});
}

void ServerConnection::on_ended(const Error& why) {
  log(LogLevel::debug, fmt::format("a connection from {} ended: {}", peer_->label(), why.what()));
  const std::scoped_lock lock(peer_->mutex());
  host_.connection_ended(*this);
}

}  // namespace crossdock
