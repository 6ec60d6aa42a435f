#include "engine/stream/stream_link.h"

#include "engine/stream/probe_connection.h"

namespace crossdock {
namespace {

constexpr Duration kRedialPause = 20ms;
constexpr std::uint64_t kFirstSliceBytes = 64 << 10;
constexpr std::uint64_t kLeastSliceBytes = 16 << 10;
// Each replacement throws partial slices away, so on a lossy link more of them could keep any from ending.
constexpr unsigned kMostReplacements = 2;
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
  classes_[0].tracks.resize(1);
  classes_[1].tracks.resize(backend.options().bulk_streams);
  if (backend.options().may_stall) classes_[1].slice_bytes = kFirstSliceBytes;
}

Posted StreamLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  TrafficClass& group = classes_[class_of(*sub_transfer)];
  group.queue.push_back(sub_transfer->nbytes(), {sub_transfer, 0, sub_transfer->nbytes()});
  const ConnectionSlot* track = rouse(group, sub_transfer->nbytes(), true);
  if (!track) return {};
  const bool alone = group.queue.size() == 1 && track->sent.empty();
  return {.task = track->connection, .start_here = may_copy && alone, .spin = group.express ? 200us : 0us};
}

// Wakes as many connections as the bytes can keep busy, the least busy first. Returns that first, perhaps left asleep.
StreamLink::ConnectionSlot* StreamLink::rouse(TrafficClass& group, std::uint64_t bytes, bool leave_first) {
  if (!host_.fenced()) return nullptr;
  const auto load = [](const ConnectionSlot& track) { return track.sent.size(); };
  ConnectionSlot* first = &*std::ranges::min_element(group.tracks, {}, load);
  for (ConnectionSlot& track : group.tracks) {
    if (&track != first && bytes <= kMaxSliceBytes) continue;
    if (!track.connection) {
      track.connection = std::make_shared<ClientConnection>(*this, host_, backend_, group.express, redial_);
    }
    if (&track != first || !leave_first) track.connection->wake();
  }
  return first;
}

void StreamLink::resume() {
  for (TrafficClass& group : classes_) {
    drop_ended(group);
    if (!group.queue.empty()) rouse(group, kMaxSliceBytes + 1, false);
  }
}

void StreamLink::drop_ended(TrafficClass& group) {
  while (!group.queue.empty() && group.queue.front().sub_transfer->guard->closed()) group.queue.pop_front();
}

Slice StreamLink::cut(TrafficClass& group) {
  Slice& rest = group.queue.front();
  const std::uint64_t most =
      rest.sub_transfer->remote.fit(rest.offset, std::min(rest.length, group.slice_bytes), kMaxSliceRuns);
  Slice slice{rest.sub_transfer, rest.offset, rest.sub_transfer->uniform_length(rest.offset, most)};
  rest.offset += slice.length;
  rest.length -= slice.length;
  group.queue.end_turn(slice.length, rest.length == 0);
  return slice;
}

std::pair<StreamLink::TrafficClass*, StreamLink::ConnectionSlot*> StreamLink::find(const ClientConnection& connection) {
  for (TrafficClass& group : classes_) {
    for (ConnectionSlot& track : group.tracks) {
      if (track.connection.get() == &connection) return {&group, &track};
    }
  }
  return {};
}

std::vector<Slice> StreamLink::exchange(const ClientConnection& connection, const std::vector<SliceStatus>& outcomes) {
  const auto [group, track] = find(connection);
  if (!track) return {};
  for (const SliceStatus status : outcomes) {
    const Sent sent = std::move(track->sent.front());
    track->sent.pop_front();
    acknowledge(sent, status);
  }
  if (!outcomes.empty()) {
    group->last_reply = Clock::now();
    group->failures = 0;
    group->fell_silent = kNever;
    fit_slices(*group, group->last_reply - std::exchange(track->awaited_since, group->last_reply));
  }

  // With several connections, each takes a little at a time, so that the first to wake doesn't take it all.
  const std::size_t share = group->tracks.size() > 1 ? 2 : kMaxQueueDepth;
  std::vector<Slice> slices;
  for (drop_ended(*group); !group->queue.empty() && track->sent.size() < settings().queue_depth; drop_ended(*group)) {
    if (slices.size() == share) break;
    if (track->sent.empty()) {
      track->connection->note_progress();
      track->awaited_since = track->connection->last_progress();
    }
    track->sent.push_back({slices.emplace_back(cut(*group))});
  }
  return slices;
}

// A fabric delivers whole messages, and shows nothing of one that is on its way. So on a slow one the slices must be
// small, or it would seem to have stalled.
void StreamLink::fit_slices(TrafficClass& group, Duration wait) const {
  if (!backend_.options().may_stall || group.express) return;
  const Duration limit = stall_limit(settings()) / 10;
  if (wait > limit) group.slice_bytes = std::max(group.slice_bytes / 2, kLeastSliceBytes);
  if (wait < limit / 4) group.slice_bytes = std::min(group.slice_bytes * 2, kMaxSliceBytes);
}

void StreamLink::release(const Sent& sent) {
  if (sent.stray && --stray_writes_ == 0) host_.link_changed();
}

void StreamLink::acknowledge(const Sent& sent, SliceStatus status) {
  release(sent);
  const SubTransfer& sub_transfer = *sent.slice.sub_transfer;
  status == SliceStatus::done ? host_.completed(sub_transfer, sent.slice.length, 0)
                              : host_.failed(sub_transfer, error_of(status));
}

void StreamLink::abandon(const SubTransfer& sub_transfer) {
  TrafficClass& group = classes_[class_of(sub_transfer)];
  drop_ended(group);
  if (sub_transfer.action != Action::write) return;
  for (ConnectionSlot& track : group.tracks) {
    for (Sent& sent : track.sent) {
      if (sent.slice.sub_transfer.get() == &sub_transfer && !std::exchange(sent.stray, true)) ++stray_writes_;
    }
  }
}

Instant StreamLink::oldest_progress(const TrafficClass& group) {
  Instant oldest = kNever;
  for (const ConnectionSlot& track : group.tracks) {
    if (!track.sent.empty()) oldest = std::min(oldest, track.connection->last_progress());
  }
  return oldest;
}

bool StreamLink::is_still_silent(const TrafficClass& group) {
  return group.fell_silent != kNever && std::ranges::none_of(group.tracks, [](const ConnectionSlot& track) {
           return track.connection && track.connection->has_heard();
         });
}

Instant StreamLink::last_progress(const SubTransfer& sub_transfer) const {
  const TrafficClass& group = classes_[class_of(sub_transfer)];
  if (is_still_silent(group)) return group.fell_silent;
  const Instant oldest = oldest_progress(group);
  // With nothing sent, it waits for a fence.
  return oldest == kNever ? std::max(group.last_reply, host_.status().last_reply) : oldest;
}

Instant StreamLink::progress_of_strays() const {
  Instant oldest = kNever;
  for (const TrafficClass& group : classes_) {
    for (const ConnectionSlot& track : group.tracks) {
      if (std::ranges::any_of(track.sent, &Sent::stray)) oldest = std::min(oldest, track.connection->last_progress());
    }
  }
  return oldest;
}

bool StreamLink::may_replace(const TrafficClass& group) const {
  return !backend_.options().may_stall && group.failures < kMostReplacements;
}

Instant StreamLink::silent_since() const {
  Instant oldest = kNever;
  for (const TrafficClass& group : classes_) {
    if (may_replace(group)) oldest = std::min(oldest, oldest_progress(group));
  }
  return oldest;
}

void StreamLink::replace_silent(Instant cutoff) {
  TrafficClass* culprit = nullptr;
  for (TrafficClass& group : classes_) {
    if (!may_replace(group) || oldest_progress(group) >= cutoff) continue;
    if (!is_still_silent(group)) group.fell_silent = oldest_progress(group);
    culprit = &group;
  }
  if (culprit) lanes_failed(*culprit, {Fault::timeout, kSilent});
}

bool StreamLink::interrupt() {
  if (probe_) std::exchange(probe_, nullptr)->stop();
  bool in_flight = false;
  for (TrafficClass& group : classes_) {
    for (ConnectionSlot& track : group.tracks) {
      if (track.connection) std::exchange(track.connection, nullptr)->stop();
      for (; !track.sent.empty(); track.sent.pop_back()) {
        const Sent& sent = track.sent.back();
        release(sent);
        group.queue.push_front(sent.slice.sub_transfer->nbytes(), sent.slice);
        in_flight = true;
      }
    }
    group.queue.erase_if([](const Slice& slice) { return slice.sub_transfer->guard->closed(); });
  }
  return in_flight;
}

void StreamLink::lane_ended(const ClientConnection& connection, const Error& why) {
  const auto [group, track] = find(connection);
  if (!track) return;
  if (track->sent.empty() && group->queue.empty()) {
    track->connection.reset();
    return;
  }
  lanes_failed(*group, why);
}

void StreamLink::lanes_failed(TrafficClass& culprit, const Error& why) {
  peer().set_last_failure(why.what());
  redial_ = Clock::now() + kRedialPause;
  // A fence follows even if nothing was in flight, because its reply tells a dead peer from a broken connection.
  host_.interrupt_links(true);
  if (++culprit.failures >= backend_.options().attempts || why.fault() == Fault::no_route) {
    backoff_.failed_in_use();
    go_down(why);
    for (TrafficClass& group : classes_) {
      for (const Slice& slice : group.queue.take_all()) {
        host_.reroute(*slice.sub_transfer, slice.offset, slice.length, group.last_reply);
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
  for (TrafficClass& group : classes_) {
    if (oldest_progress(group) >= cutoff) continue;
    if (!group.express) group.slice_bytes = kLeastSliceBytes;
    lanes_failed(group, {Fault::timeout, kSilent});
  }
}

void StreamLink::probe_ended(const Connection& probe, const std::optional<Error>& why) {
  if (probe_.get() != &probe) return;
  std::exchange(probe_, nullptr)->stop();
  if (why) {
    backoff_.probe_failed(settings().timeout);
    go_down(*why);
  } else {
    for (TrafficClass& group : classes_) group.failures = 0;
    come_up();
  }
}

std::size_t StreamLink::connections() const {
  std::size_t count = 0;
  for (const TrafficClass& group : classes_) {
    for (const ConnectionSlot& track : group.tracks) count += track.connection ? 1U : 0U;
  }
  return count;
}

}  // namespace crossdock
