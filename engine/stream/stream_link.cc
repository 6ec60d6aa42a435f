#include "engine/stream/stream_link.h"

#include "engine/stream/probe_connection.h"

namespace crossdock {
namespace {

constexpr Duration kRedialPause = 20ms;
constexpr std::uint64_t kFirstSliceBytes = 64 << 10;
constexpr std::uint64_t kMinSliceBytes = 16 << 10;
// Replacing a connection discards its partly sent slices. On a lossy network, more replacements could starve them all.
constexpr unsigned kMaxReplacements = 2;
constexpr const char* kSilent = "its streams get no reply";

Error error_of(SliceStatus status) {
  if (status == SliceStatus::denied) return revoked_ticket();
  if (status == SliceStatus::out_of_range)
    return {Fault::access_denied, "the owner says that the range is not the ticket's"};
  return {Fault::failed, "the owner could not reach its own memory; its log says why"};
}

}  // namespace

std::unique_ptr<PeerLink> StreamBackend::make_link(LinkHost& host) { return std::make_unique<StreamLink>(host, *this); }

StreamLink::StreamLink(LinkHost& host, StreamBackend& backend)
    : PeerLink(host, backend.name(), backend.options().path), backend_(backend) {
  classes_[0].express = true;
  classes_[0].slots.resize(1);
  classes_[1].slots.resize(backend.options().bulk_streams);
  if (backend.options().may_stall) classes_[1].slice_bytes = kFirstSliceBytes;
}

Posted StreamLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  TrafficClass& traffic = classes_[class_of(*sub_transfer)];
  traffic.queue.push_back(sub_transfer->nbytes(), {sub_transfer, 0, sub_transfer->nbytes()});
  const ConnectionSlot* slot = wake_connections(traffic, sub_transfer->nbytes(), true);
  if (!slot) return {};
  const bool alone = traffic.queue.size() == 1 && slot->sent.empty();
  return {.task = slot->connection, .start_here = may_copy && alone, .spin = traffic.express ? 200us : 0us};
}

StreamLink::ConnectionSlot* StreamLink::wake_connections(TrafficClass& traffic, std::uint64_t bytes,
                                                         bool skip_least_busy) {
  if (!host_.fenced()) return nullptr;
  const auto load = [](const ConnectionSlot& slot) { return slot.sent.size(); };
  ConnectionSlot* least_busy = &*std::ranges::min_element(traffic.slots, {}, load);
  for (ConnectionSlot& slot : traffic.slots) {
    if (&slot != least_busy && bytes <= kMaxSliceBytes) continue;
    if (!slot.connection) {
      slot.connection = std::make_shared<ClientConnection>(*this, host_, backend_, traffic.express, redial_at_);
    }
    if (&slot != least_busy || !skip_least_busy) slot.connection->wake();
  }
  return least_busy;
}

void StreamLink::resume() {
  for (TrafficClass& traffic : classes_) {
    drop_ended(traffic);
    if (!traffic.queue.empty()) wake_connections(traffic, kMaxSliceBytes + 1, false);
  }
}

void StreamLink::drop_ended(TrafficClass& traffic) {
  while (!traffic.queue.empty() && traffic.queue.front().sub_transfer->guard->closed()) traffic.queue.pop_front();
}

Slice StreamLink::take_slice(TrafficClass& traffic) {
  Slice& rest = traffic.queue.front();
  const std::uint64_t max_bytes =
      rest.sub_transfer->remote.fit(rest.offset, std::min(rest.length, traffic.slice_bytes), kMaxSliceRuns);
  Slice slice{rest.sub_transfer, rest.offset, rest.sub_transfer->uniform_length(rest.offset, max_bytes)};
  rest.offset += slice.length;
  rest.length -= slice.length;
  traffic.queue.charge_front(slice.length, rest.length == 0);
  return slice;
}

std::pair<StreamLink::TrafficClass*, StreamLink::ConnectionSlot*> StreamLink::find(const ClientConnection& connection) {
  for (TrafficClass& traffic : classes_) {
    for (ConnectionSlot& slot : traffic.slots) {
      if (slot.connection.get() == &connection) return {&traffic, &slot};
    }
  }
  return {};
}

std::vector<Slice> StreamLink::exchange(const ClientConnection& connection, const std::vector<SliceStatus>& statuses) {
  const auto [traffic, slot] = find(connection);
  if (!slot) return {};
  for (const SliceStatus status : statuses) {
    const SentSlice sent = std::move(slot->sent.front());
    slot->sent.pop_front();
    acknowledge(sent, status);
  }
  if (!statuses.empty()) {
    traffic->last_reply = Clock::now();
    traffic->failures = 0;
    traffic->silent_from = kNever;
    adapt_slice_size(*traffic, traffic->last_reply - std::exchange(slot->waiting_since, traffic->last_reply));
  }

  // With several connections, each takes only a few slices at a time, so that the first to wake doesn't take them all.
  const std::size_t batch = traffic->slots.size() > 1 ? 2 : kMaxQueueDepth;
  std::vector<Slice> slices;
  for (drop_ended(*traffic); !traffic->queue.empty() && slot->sent.size() < settings().queue_depth;
       drop_ended(*traffic)) {
    if (slices.size() == batch) break;
    if (slot->sent.empty()) {
      slot->connection->mark_progress();
      slot->waiting_since = slot->connection->last_progress();
    }
    slot->sent.push_back({slices.emplace_back(take_slice(*traffic))});
  }
  return slices;
}

// A fabric delivers whole messages, and shows no progress while one is on its way. On a slow fabric the slices must
// therefore be small, or the connection would seem to have stalled.
void StreamLink::adapt_slice_size(TrafficClass& traffic, Duration wait) const {
  if (!backend_.options().may_stall || traffic.express) return;
  const Duration limit = stall_limit(settings()) / 10;
  if (wait > limit) traffic.slice_bytes = std::max(traffic.slice_bytes / 2, kMinSliceBytes);
  if (wait < limit / 4) traffic.slice_bytes = std::min(traffic.slice_bytes * 2, kMaxSliceBytes);
}

void StreamLink::uncount_stray(const SentSlice& sent) {
  if (sent.stray && --stray_writes_ == 0) host_.link_changed();
}

void StreamLink::acknowledge(const SentSlice& sent, SliceStatus status) {
  uncount_stray(sent);
  const SubTransfer& sub_transfer = *sent.slice.sub_transfer;
  status == SliceStatus::done ? host_.completed(sub_transfer, sent.slice.length, 0)
                              : host_.failed(sub_transfer, error_of(status));
}

void StreamLink::abandon(const SubTransfer& sub_transfer) {
  TrafficClass& traffic = classes_[class_of(sub_transfer)];
  drop_ended(traffic);
  if (sub_transfer.action != Action::write) return;
  for (ConnectionSlot& slot : traffic.slots) {
    for (SentSlice& sent : slot.sent) {
      if (sent.slice.sub_transfer.get() == &sub_transfer && !std::exchange(sent.stray, true)) ++stray_writes_;
    }
  }
}

Instant StreamLink::oldest_progress(const TrafficClass& traffic) {
  Instant oldest = kNever;
  for (const ConnectionSlot& slot : traffic.slots) {
    if (!slot.sent.empty()) oldest = std::min(oldest, slot.connection->last_progress());
  }
  return oldest;
}

bool StreamLink::is_still_silent(const TrafficClass& traffic) {
  return traffic.silent_from != kNever && std::ranges::none_of(traffic.slots, [](const ConnectionSlot& slot) {
           return slot.connection && slot.connection->has_received();
         });
}

Instant StreamLink::last_progress(const SubTransfer& sub_transfer) const {
  const TrafficClass& traffic = classes_[class_of(sub_transfer)];
  if (is_still_silent(traffic)) return traffic.silent_from;
  const Instant oldest = oldest_progress(traffic);
  // If nothing is in flight, the sub-transfer is waiting for a fence, so replies to calls count as progress.
  return oldest == kNever ? std::max(traffic.last_reply, host_.status().last_reply) : oldest;
}

Instant StreamLink::progress_of_strays() const {
  Instant oldest = kNever;
  for (const TrafficClass& traffic : classes_) {
    for (const ConnectionSlot& slot : traffic.slots) {
      if (std::ranges::any_of(slot.sent, &SentSlice::stray))
        oldest = std::min(oldest, slot.connection->last_progress());
    }
  }
  return oldest;
}

bool StreamLink::may_replace(const TrafficClass& traffic) const {
  return !backend_.options().may_stall && traffic.failures < kMaxReplacements;
}

Instant StreamLink::silent_since() const {
  Instant oldest = kNever;
  for (const TrafficClass& traffic : classes_) {
    if (may_replace(traffic)) oldest = std::min(oldest, oldest_progress(traffic));
  }
  return oldest;
}

void StreamLink::replace_silent(Instant cutoff) {
  TrafficClass* failed = nullptr;
  for (TrafficClass& traffic : classes_) {
    if (!may_replace(traffic) || oldest_progress(traffic) >= cutoff) continue;
    if (!is_still_silent(traffic)) traffic.silent_from = oldest_progress(traffic);
    failed = &traffic;
  }
  if (failed) connections_failed(*failed, {Fault::timeout, kSilent});
}

bool StreamLink::interrupt() {
  if (probe_) std::exchange(probe_, nullptr)->stop();
  bool in_flight = false;
  for (TrafficClass& traffic : classes_) {
    for (ConnectionSlot& slot : traffic.slots) {
      if (slot.connection) std::exchange(slot.connection, nullptr)->stop();
      for (; !slot.sent.empty(); slot.sent.pop_back()) {
        const SentSlice& sent = slot.sent.back();
        uncount_stray(sent);
        traffic.queue.push_front(sent.slice.sub_transfer->nbytes(), sent.slice);
        in_flight = true;
      }
    }
    traffic.queue.erase_if([](const Slice& slice) { return slice.sub_transfer->guard->closed(); });
  }
  return in_flight;
}

void StreamLink::connection_ended(const ClientConnection& connection, const Error& why) {
  const auto [traffic, slot] = find(connection);
  if (!slot) return;
  if (slot->sent.empty() && traffic->queue.empty()) {
    slot->connection.reset();
    return;
  }
  connections_failed(*traffic, why);
}

void StreamLink::connections_failed(TrafficClass& failed, const Error& why) {
  peer().set_last_failure(why.what());
  redial_at_ = Clock::now() + kRedialPause;
  // A fence follows even if nothing was in flight, because its reply tells a dead peer from a broken connection.
  host_.interrupt_links(true);
  if (++failed.failures >= backend_.options().attempts || why.fault() == Fault::no_route) {
    backoff_.failed_in_use();
    go_down(why);
    for (TrafficClass& traffic : classes_) {
      for (const Slice& slice : traffic.queue.take_all()) {
        host_.reroute(*slice.sub_transfer, slice.offset, slice.length, traffic.last_reply);
      }
    }
  }
  host_.resume_links();
}

void StreamLink::progress(Instant now) {
  const Instant cutoff = now - stall_limit(settings());
  if (probe_ && probe_->last_progress() < cutoff) probe_ended(*probe_, Error(Fault::timeout, kSilent));
  if (outage() && !probe_ && backoff_.due(now) && host_.status().connected) {
    probe_ = std::make_shared<ProbeConnection>(*this, host_, backend_);
    probe_->wake();
  }
  if (!backend_.options().may_stall) return;
  for (TrafficClass& traffic : classes_) {
    if (oldest_progress(traffic) >= cutoff) continue;
    if (!traffic.express) traffic.slice_bytes = kMinSliceBytes;
    connections_failed(traffic, {Fault::timeout, kSilent});
  }
}

void StreamLink::probe_ended(const Connection& probe, const std::optional<Error>& why) {
  if (probe_.get() != &probe) return;
  std::exchange(probe_, nullptr)->stop();
  if (why) {
    backoff_.probe_failed(settings().timeout);
    go_down(*why);
  } else {
    for (TrafficClass& traffic : classes_) traffic.failures = 0;
    come_up();
  }
}

std::size_t StreamLink::connections() const {
  std::size_t count = 0;
  for (const TrafficClass& traffic : classes_) {
    for (const ConnectionSlot& slot : traffic.slots) count += slot.connection ? 1U : 0U;
  }
  return count;
}

}  // namespace crossdock
