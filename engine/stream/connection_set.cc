#include "engine/stream/connection_set.h"

#include <algorithm>
#include <utility>

namespace crossdock {
namespace {

// Until more connections have been seen to help, there is no sign of several paths, and short slices only cost CPU.
constexpr std::uint64_t kUnspreadWindow = 256 << 10;
constexpr std::uint64_t kMinSpreadBytes = 64 << 10;
// A slice that starts in the middle of a floating-point value would not shrink.
constexpr std::uint64_t kSpreadUnit = 4096;
// The owner spends a descriptor on each connection before it can refuse it, so only a few are dialled at once.
constexpr std::size_t kMaxJoining = 4;
// A connection that takes longer than this many slices' time to join is not waited for. Its path may be dead.
constexpr int kDelaysToJoin = 10;
constexpr Duration kFirstExtrasPause = 1s;
constexpr Duration kMaxExtrasPause = 32s;

}  // namespace

ConnectionSet::ConnectionSet(Options options) : options_(std::move(options)) {
  if (options_.most > 0) scaler_.emplace(options_.least, options_.most);
  while (slots_.size() < (scaler_ ? 1 : options_.least)) slots_.push_back({static_cast<unsigned>(slots_.size())});
}

ConnectionSlot* ConnectionSet::find(const Connection& connection) {
  const auto found =
      std::ranges::find(slots_, &connection, [](const ConnectionSlot& slot) { return slot.connection.get(); });
  return found == slots_.end() ? nullptr : &*found;
}

bool ConnectionSet::has_slices() const {
  return std::ranges::any_of(slots_, [](const ConnectionSlot& slot) { return !slot.sent.empty(); });
}

bool ConnectionSet::takes_slices(const ConnectionSlot& slot) const {
  if (!is_extra(slot)) return true;
  return slot.index < active() && slot.connection && slot.connection->has_joined() && !slot.connection->is_closing();
}

// Of two idle connections, the one with the larger window has been the faster.
double ConnectionSet::load(const ConnectionSlot& slot) const {
  if (!scaler_) return static_cast<double>(slot.sent.size());
  return static_cast<double>(slot.window.in_flight() + 1) / static_cast<double>(slot.window.bytes());
}

ConnectionSlot& ConnectionSet::wake(std::uint64_t bytes, bool skip_least_busy) {
  ConnectionSlot* least_busy = &slots_.front();
  for (ConnectionSlot& slot : slots_) {
    if (takes_slices(slot) && load(slot) < load(*least_busy)) least_busy = &slot;
  }
  const bool spread = bytes > (has_grown() ? slice_bytes(*least_busy, bytes) : kMaxSliceBytes);
  for (ConnectionSlot& slot : slots_) {
    if (&slot != least_busy && !(spread && has_room(slot))) continue;
    if (!slot.connection) open(slot);
    if (&slot != least_busy || !skip_least_busy) slot.connection->wake();
  }
  if (scaler_ && (spread || !least_busy->sent.empty())) open_extras();
  return *least_busy;
}

bool ConnectionSet::has_room(const ConnectionSlot& slot) const {
  return takes_slices(slot) && slot.sent.size() < options_.queue_depth && (!scaler_ || slot.window.has_room());
}

std::uint64_t ConnectionSet::slice_bytes(const ConnectionSlot& slot, std::uint64_t bytes) const {
  if (!scaler_) return kMaxSliceBytes;
  const std::uint64_t even_share =
      has_grown() ? std::max(bytes / (batch() * active()) / kSpreadUnit * kSpreadUnit, kMinSpreadBytes) : bytes;
  return std::min({slot.window.slice_bytes(), even_share, kMaxSliceBytes});
}

void ConnectionSet::add_slice(ConnectionSlot& slot, Slice slice) {
  if (slot.sent.empty()) {
    slot.connection->mark_progress();
    slot.waiting_since = slot.connection->last_progress();
  }
  SliceWindow::Mark mark;
  if (scaler_) {
    mark = slot.window.on_sent(slice.length, Clock::now());
    if (!has_slices()) sampled_at_ = mark.sent;
  }
  slot.sent.push_back({std::move(slice), mark});
}

SentSlice ConnectionSet::finish_slice(ConnectionSlot& slot, std::uint64_t saved_bytes, Instant now, bool queued) {
  SentSlice sent = std::move(slot.sent.front());
  slot.sent.pop_front();
  if (!scaler_) return sent;
  target_.on_reply(sent.mark.sent, now);
  slot.window.on_reply(sent.mark, now, target_.get());
  if (!has_grown()) slot.window.raise_to(kUnspreadWindow);

  const std::pair before(scaler_->active(), scaler_->kept());
  // The scaler counts what the network has carried, so that it does not take compression for another path.
  scaler_->add({.bytes = sent.slice.length - saved_bytes,
                .busy = std::max<Duration>(now - sampled_at_, 0ns),
                .backlog = queued || !slot.sent.empty() || sent.mark.in_flight > sent.mark.bytes,
                .steady = std::ranges::none_of(slots_, [&](const ConnectionSlot& any) { return is_joining(any, now); }),
                .delay = target_.get()});
  sampled_at_ = std::max(sampled_at_, now);
  rescaled_ |= before != std::pair(scaler_->active(), scaler_->kept());
  wants_extras_ |= scaler_->active() > before.first;
  return sent;
}

bool ConnectionSet::adjust(ConnectionSlot& slot, bool queued) {
  bool changed = std::exchange(rescaled_, false);
  const auto close_if_due = [&](ConnectionSlot& any) {
    if (!any.connection || !any.sent.empty()) return;
    const bool surplus = scaler_ && any.index >= scaler_->kept();
    // The first connection is the one that the peer's transfers rely on, so it closes only once they have ended.
    if (!surplus && !(any.connection->is_closing() && (is_extra(any) || !queued))) return;
    if (!surplus && is_extra(any) && has_slices()) pause_extras();
    close(any);
    changed = true;
  };
  if (changed) {
    std::ranges::for_each(slots_, close_if_due);
  } else {
    close_if_due(slot);
  }
  if (wants_extras_ && has_slices()) open_extras();
  return changed;
}

void ConnectionSet::open(ConnectionSlot& slot) {
  slot.connection = options_.make_connection(is_extra(slot));
  if (!scaler_) return;
  slot.dialled = Clock::now();
  // The new connection may share a path with the others, so it starts with an even share of what they have in flight.
  std::uint64_t total = 0;
  for (const ConnectionSlot& other : slots_) total += &other != &slot && other.connection ? other.window.bytes() : 0;
  slot.window = SliceWindow(std::min(total, options_.queue_depth * kMaxSliceBytes) / active());
  if (!has_grown()) slot.window.raise_to(kUnspreadWindow);
}

bool ConnectionSet::is_joining(const ConnectionSlot& slot, Instant now) const {
  return slot.connection && !slot.connection->has_joined() && now - slot.dialled < kDelaysToJoin * target_.get();
}

void ConnectionSet::open_extras() {
  const Instant now = Clock::now();
  wants_extras_ = now < extras_from_;
  if (wants_extras_) return;
  while (slots_.size() < active()) slots_.push_back({static_cast<unsigned>(slots_.size())});
  std::size_t working = 0;
  std::size_t joining = 0;
  for (const ConnectionSlot& slot : slots_) {
    working += slot.connection && slot.connection->has_received() ? 1U : 0U;
    joining += is_joining(slot, now) ? 1U : 0U;
  }
  for (unsigned index = 1; index < active() && !wants_extras_; ++index) {
    if (slots_[index].connection) continue;
    wants_extras_ = joining++ >= std::min(working, kMaxJoining);
    if (wants_extras_) continue;
    open(slots_[index]);
    slots_[index].connection->wake();
  }
}

void ConnectionSet::pause_extras() {
  const Instant now = Clock::now();
  wants_extras_ = true;
  if (now < extras_from_) return;
  const bool again = now - extras_from_ < extras_pause_;
  extras_pause_ = again ? std::min(2 * extras_pause_, kMaxExtrasPause) : kFirstExtrasPause;
  extras_from_ = now + extras_pause_;
}

void ConnectionSet::close(ConnectionSlot& slot) {
  if (!slot.connection) return;
  if (scaler_ && slot.index < scaler_->kept() && slot.connection->has_received()) scaler_->on_paths_changed();
  std::exchange(slot.connection, nullptr)->stop();
  slot.window = SliceWindow();
}

void ConnectionSet::on_extra_lost(ConnectionSlot& slot) {
  close(slot);
  pause_extras();
}

}  // namespace crossdock
