#include "engine/stream/connection.h"

#include <sched.h>

#include <array>

#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/wire/data_frames.h"
#include "engine/wire/handshake.h"

namespace crossdock {
namespace {

// How many messages have their GPU data packed ahead of the stream.
constexpr std::size_t kPackedAhead = 3;
constexpr Duration kLongestLoan = 20ms;

}  // namespace

Connection::Connection(PeerState& peer, bool express)
    : Task(express ? peer.context().loop : peer.context().workers), peer_(peer.shared_from_this()) {}

void Connection::attach(std::unique_ptr<Stream> stream) {
  stream_ = std::move(stream);
  input_.emplace(*stream_);
}

std::function<void()> Connection::dialler(StreamBackend& backend, const PeerStatus& status, bool express) {
  const ConnectionHello hello{peer_->context().incarnation, status.key, status.epoch, express,
                              std::string(backend.name())};
  return [this, &backend, hello, info = *status.info] {
    attach(backend.dial(info, [&](std::size_t descriptors) {
      return preamble() + frame(FrameKind::connection_hello, hello.encode(), descriptors);
    }));
  };
}

os::Next Connection::step() {
  Error why(Fault::cancelled, "it was stopped");
  try {
    if (!stopping_) return Clock::now() < start_ ? os::Next::at(start_) : turn();
  } catch (const std::exception& error) {
    why = as_error(error);
  }
  outbox_.clear();
  incoming_.reset();
  input_.reset();
  stream_.reset();
  ended(why);
  return os::Next::finished();
}

os::Next Connection::turn() {
  if (input_) input_->begin_turn();
  const bool was_idle = outbox_.empty();
  work();
  if (was_idle && !outbox_.empty()) last_activity_ = Clock::now();
  prepare_outbox();
  const bool was_full = !wants_input();
  const bool awaited = sending_is_progress();
  const bool sent = send_outbox() > 0;
  const bool received = input().received_in_turn() > 0;
  const Instant now = Clock::now();
  if (received || (sent && awaited)) last_progress_.store(now, std::memory_order_relaxed);
  if (received) has_heard_.store(true, std::memory_order_relaxed);
  if (sent || received) {
    last_activity_ = now;
    // Staging may have room now, and so may the outbox, for input that is buffered already.
    if (!outbox_.empty() || was_full) return os::Next::again();
  }

  const Duration quiet = now - last_activity_;
  const bool starved = incoming_ && incoming_->waits_locally();
  const bool can_send = !outbox_.empty() && outbox_.front().ready;
  const bool polls = starved || is_landing() || std::ranges::any_of(outbox_, [](const Message& message) {
                       return message.payload.waits_locally();
                     });
  // A kernel takes some tens of microseconds. That is worth spinning for only if the stream has nothing to do.
  if (quiet < linger_ || (polls && !can_send && quiet < 100us)) {
    sched_yield();
    return os::Next::again();
  }

  input().rest();
  os::Next next = stream_->await(can_send, wants_input() && !starved);
  next.until = std::min({next.until, polls ? now + poll_interval(quiet) : kNever, return_overdue_staging(now)});
  return next;
}

// A slow or frozen peer must not keep staging from the others.
Instant Connection::return_overdue_staging(Instant now) {
  Instant oldest = kNever;
  const auto scope = [&](Payload& payload) {
    if (payload.chunk_taken() <= now - kLongestLoan) payload.give_chunk_back();
    oldest = std::min(oldest, payload.chunk_taken());
  };
  if (incoming_) scope(*incoming_);
  for (Message& message : outbox_) {
    if (message.ready) scope(message.payload);
  }
  return oldest == kNever ? kNever : oldest + kLongestLoan;
}

void Connection::prepare_outbox() {
  std::size_t ahead = 0;
  bool in_turn = true;
  for (Message& message : outbox_) {
    Payload& payload = message.payload;
    const bool begun = ahead == 0 && sent_ > 0;
    message.ready =
        message.acknowledges ? payload.land() : payload.prepare(stream_->side_channel(), ahead < kPackedAhead, begun);
    if (payload.cut() && !std::exchange(message.substituted, true)) message.head = substitute(message);
    in_turn &= message.ready;
    if (in_turn && !message.acknowledges) payload.dispatch(stream_->side_channel());
    ++ahead;
  }
}

std::uint64_t Connection::send_outbox() {
  const auto body_bytes = [](const Message& message) {
    return message.acknowledges ? 0 : message.payload.wire().nbytes();
  };

  std::array<iovec, kRunsPerCall> parts;
  std::size_t count = 0;
  std::uint64_t skipped = sent_;
  std::uint64_t offered = 0;
  for (Message& message : outbox_) {
    if (!message.ready || count == parts.size() || offered >= kMaxSliceBytes) break;
    if (skipped < message.head.size()) parts[count++] = {message.head.data() + skipped, message.head.size() - skipped};
    if (body_bytes(message) > 0) {
      const Cursor rest(message.payload.wire(), skipped - std::min<std::uint64_t>(skipped, message.head.size()));
      count += os::list_runs(rest, std::span(parts).subspan(count));
    }
    offered += body_bytes(message);
    skipped = 0;
  }
  if (count == 0) return 0;

  const std::uint64_t sent = stream_->send(std::span(parts).first(count));
  for (sent_ += sent; !outbox_.empty() && outbox_.front().ready; outbox_.pop_front()) {
    const std::uint64_t size = outbox_.front().head.size() + body_bytes(outbox_.front());
    if (sent_ < size) break;
    sent_ -= size;
  }
  return sent;
}

}  // namespace crossdock
