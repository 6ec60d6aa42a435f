#include "engine/stream/connection.h"

#include <sched.h>

#include <array>

#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/os/mutex.h"
#include "engine/wire/data_frames.h"

namespace crossdock {
namespace {

// How many messages at the front of the queue have their data packed before they are sent.
constexpr std::size_t kPackedAhead = 3;
constexpr Duration kMaxChunkHoldTime = 20ms;
constexpr Duration kMaxExtraIdleTime = 10s;
// The next transfer waits for the handshake of any connection but an extra one, so those stay open longer.
constexpr int kIdleTimeFactor = 6;

}  // namespace

Connection::Connection(PeerState& peer, ConnectionKind kind, ConnectionBudget* budget)
    : Task(kind == ConnectionKind::express ? peer.context().loop : peer.context().workers),
      peer_(peer.shared_from_this()),
      kind_(kind),
      budget_(budget) {}

void Connection::enter_budget(const void* peer) {
  if (lease_ || !budget_) return;
  mark_progress();
  last_activity_ = last_progress();
  lease_ = budget_->admit(*this, peer, kind_ == ConnectionKind::extra);
  if (!lease_) throw Error(Fault::limit_exceeded, "there is no room for an extra connection");
}

void Connection::ask_to_close() {
  closing_ = true;
  wake();
}

void Connection::attach(std::unique_ptr<Stream> stream) {
  stream_ = std::move(stream);
  input_.emplace(*stream_);
}

os::Next Connection::step() {
  Error why(Fault::cancelled, "it was stopped");
  try {
    if (!stopping_) return Clock::now() < start_at_ ? os::Next::at(start_at_) : run_step();
  } catch (const std::exception& error) {
    why = as_error(error);
  }
  send_queue_.clear();
  incoming_.reset();
  input_.reset();
  stream_.reset();
  lease_.reset();
  on_ended(why);
  return os::Next::finished();
}

os::Next Connection::run_step() {
  if (input_) input_->begin_step();
  const bool was_idle = send_queue_.empty();
  process();
  if (was_idle && !send_queue_.empty()) last_activity_ = Clock::now();
  prepare_messages();
  const bool was_full = !wants_input();
  const bool sending_counts = sending_is_progress();
  const bool sent = send_messages() > 0;
  const bool received = input().received_in_step() > 0;
  const Instant now = Clock::now();
  if (received || (sent && sending_counts)) last_progress_.store(now, std::memory_order_relaxed);
  if (received) has_received_.store(true, std::memory_order_relaxed);
  if (sent || received) {
    last_activity_ = now;
    // A chunk may be free now. So may a place in the send queue, for a request that is already buffered.
    if (!send_queue_.empty() || was_full) return os::Next::again();
  }

  const Duration idle = now - last_activity_;
  const bool receive_blocked = incoming_ && incoming_->needs_polling();
  const bool can_send = !send_queue_.empty() && send_queue_.front().ready;
  const bool must_poll =
      receive_blocked || is_unpacking() ||
      std::ranges::any_of(send_queue_, [](const Message& message) { return message.payload.needs_polling(); });
  // A kernel takes some tens of microseconds. That is worth spinning for only if the stream has nothing to do.
  if (idle < spin_time_ || (must_poll && !can_send && idle < 100us)) {
    sched_yield();
    return os::Next::again();
  }

  input().release_if_empty();
  os::Next next = stream_->await(can_send, wants_input() && !receive_blocked);
  next.until = std::min(
      {next.until, must_poll ? now + poll_interval(idle) : kNever, release_overdue_chunks(now), check_idleness(now)});
  return next;
}

// The time of the next check moves only once it has come, so that a busy connection seldom sets its timer.
Instant Connection::check_idleness(Instant now) {
  if (!lease_) return kNever;
  if (now < idle_check_at_ && !is_closing()) return idle_check_at_;
  const Duration limit = std::min(peer_->context().settings.timeout, kMaxExtraIdleTime);
  if (!is_closing()) {
    idle_check_at_ = last_activity_ + (kind_ == ConnectionKind::extra ? limit : kIdleTimeFactor * limit);
    if (now >= idle_check_at_) ask_to_close();
    return idle_check_at_;
  }
  // The holder is frozen or cut off. If it has sent a request meanwhile, it sends that again after a fence.
  if (incoming_ || !send_queue_.empty() || awaits_reply()) return kNever;
  if (now >= last_activity_ + limit / 3) throw Error(Fault::timeout, "it was idle, and was not closed when asked");
  return last_activity_ + limit / 3;
}

// All peers share the pinned chunks, so a slow or frozen peer must not hold any for long.
Instant Connection::release_overdue_chunks(Instant now) {
  Instant oldest = kNever;
  const auto release_if_overdue = [&](Payload& payload) {
    if (payload.chunk_taken_at() <= now - kMaxChunkHoldTime) payload.release_chunk();
    oldest = std::min(oldest, payload.chunk_taken_at());
  };
  if (incoming_) release_if_overdue(*incoming_);
  for (Message& message : send_queue_) {
    if (message.ready) release_if_overdue(message.payload);
  }
  return oldest == kNever ? kNever : oldest + kMaxChunkHoldTime;
}

void Connection::prepare_messages() {
  std::size_t position = 0;
  bool in_order = true;
  for (Message& message : send_queue_) {
    Payload& payload = message.payload;
    const bool partly_sent = position == 0 && sent_ > 0;
    const bool was_ready = message.ready;
    message.ready = message.is_ack ? payload.unpack()
                                   : payload.prepare(stream_->side_channel(), position < kPackedAhead, partly_sent);
    if (payload.aborted() && !std::exchange(message.header_replaced, true))
      message.header = replacement_header(message);
    if (!was_ready && !message.is_ack && payload.frame_bytes() > 0) announce_frame(position);
    in_order &= message.ready;
    if (in_order && !message.is_ack) payload.send_on_side_channel(stream_->side_channel());
    ++position;
  }
}

std::uint64_t Connection::send_messages() {
  os::assert_no_lock_held();
  const auto body_bytes = [](const Message& message) { return message.is_ack ? 0 : message.payload.wire().nbytes(); };

  std::array<iovec, kRunsPerCall> parts;
  std::size_t count = 0;
  std::uint64_t skipped = sent_;
  std::uint64_t listed_bytes = 0;
  for (Message& message : send_queue_) {
    if (!message.ready || count == parts.size() || listed_bytes >= kMaxSliceBytes) break;
    if (skipped < message.header.size())
      parts[count++] = {message.header.data() + skipped, message.header.size() - skipped};
    if (body_bytes(message) > 0) {
      const Cursor rest(message.payload.wire(), skipped - std::min<std::uint64_t>(skipped, message.header.size()));
      count += os::list_runs(rest, std::span(parts).subspan(count));
    }
    listed_bytes += body_bytes(message);
    skipped = 0;
  }
  if (count == 0) return 0;

  const std::uint64_t sent = stream_->send(std::span(parts).first(count));
  for (sent_ += sent; !send_queue_.empty() && send_queue_.front().ready; send_queue_.pop_front()) {
    const std::uint64_t size = send_queue_.front().header.size() + body_bytes(send_queue_.front());
    if (sent_ < size) break;
    sent_ -= size;
  }
  return sent;
}

}  // namespace crossdock
