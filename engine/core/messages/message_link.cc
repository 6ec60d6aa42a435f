#include "engine/core/messages/message_link.h"

#include "engine/core/core.h"
#include "engine/core/fences.h"
#include "engine/core/messages/probe_lane.h"

namespace crossdock {
namespace {

constexpr Duration kRedialPause = 20ms;
constexpr std::uint64_t kFirstSliceBytes = 64 << 10;
constexpr std::uint64_t kLeastSliceBytes = 16 << 10;
// Each replacement throws partial slices away, so on a lossy link more of them could keep any from ending.
constexpr unsigned kMostReplacements = 2;
constexpr const char* kSilent = "its streams get no reply";

Error error_of(Status status) {
  if (status == Status::denied) return revoked_ticket();
  if (status == Status::out_of_range)
    return {Fault::access_denied, "the owner says that the range is not the ticket's"};
  return {Fault::failed, "the owner could not reach its own memory; its log says why"};
}

}  // namespace

MessageLink::MessageLink(PeerState& peer, Backend& backend) : PeerLink(peer, backend, backend.stream_path()) {
  classes_[0].express = true;
  classes_[0].tracks.resize(1);
  classes_[1].tracks.resize(backend.bulk_streams());
  if (backend.may_stall()) classes_[1].slice_bytes = kFirstSliceBytes;
}

Posted MessageLink::post(const std::shared_ptr<const Leg>& leg, bool may_copy) {
  Class& group = classes_[class_of(*leg)];
  group.queue.push_back(leg->nbytes(), {leg, 0, leg->nbytes()});
  const Track* track = rouse(group, leg->nbytes(), true);
  if (!track) return {};
  const bool alone = group.queue.size() == 1 && track->sent.empty();
  return {.task = track->lane, .start_here = may_copy && alone, .spin = group.express ? 200us : 0us};
}

// Wakes as many lanes as the bytes can keep busy, the least busy first. Returns that first, perhaps left asleep.
MessageLink::Track* MessageLink::rouse(Class& group, std::uint64_t bytes, bool leave_first) {
  if (!fenced(peer_)) return nullptr;
  const auto load = [](const Track& track) { return track.sent.size(); };
  Track* first = &*std::ranges::min_element(group.tracks, {}, load);
  for (Track& track : group.tracks) {
    if (&track != first && bytes <= kMaxSliceBytes) continue;
    if (!track.lane) {
      track.lane = std::make_shared<RequestLane>(*this, peer_.shared_from_this(), backend_, group.express, redial_);
    }
    if (&track != first || !leave_first) track.lane->wake();
  }
  return first;
}

void MessageLink::resume() {
  for (Class& group : classes_) {
    drop_ended(group);
    if (!group.queue.empty()) rouse(group, kMaxSliceBytes + 1, false);
  }
}

void MessageLink::drop_ended(Class& group) {
  while (!group.queue.empty() && group.queue.front().leg->gate->closed()) group.queue.pop_front();
}

Slice MessageLink::cut(Class& group) {
  Slice& rest = group.queue.front();
  const std::uint64_t most = rest.leg->remote.fit(rest.offset, std::min(rest.length, group.slice_bytes), kMaxSliceRuns);
  Slice slice{rest.leg, rest.offset, rest.leg->uniform_length(rest.offset, most)};
  rest.offset += slice.length;
  rest.length -= slice.length;
  group.queue.end_turn(slice.length, rest.length == 0);
  return slice;
}

std::pair<MessageLink::Class*, MessageLink::Track*> MessageLink::find(const RequestLane& lane) {
  for (Class& group : classes_) {
    for (Track& track : group.tracks) {
      if (track.lane.get() == &lane) return {&group, &track};
    }
  }
  return {};
}

std::vector<Slice> MessageLink::exchange(const RequestLane& lane, const std::vector<Status>& outcomes) {
  const auto [group, track] = find(lane);
  if (!track) return {};
  for (const Status status : outcomes) {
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

  // With several lanes, each takes a little at a time, so that the first to wake doesn't take it all.
  const std::size_t share = group->tracks.size() > 1 ? 2 : kMaxQueueDepth;
  std::vector<Slice> slices;
  for (drop_ended(*group); !group->queue.empty() && track->sent.size() < peer_.core->settings.queue_depth;
       drop_ended(*group)) {
    if (slices.size() == share) break;
    if (track->sent.empty()) {
      track->lane->note_progress();
      track->awaited_since = track->lane->last_progress();
    }
    track->sent.push_back({slices.emplace_back(cut(*group))});
  }
  return slices;
}

// A fabric delivers whole messages, and shows nothing of one that is on its way. So on a slow one the slices must be
// small, or it would seem to have stalled.
void MessageLink::fit_slices(Class& group, Duration wait) const {
  if (!backend_.may_stall() || group.express) return;
  const Duration limit = stall_limit(peer_.core->settings) / 10;
  if (wait > limit) group.slice_bytes = std::max(group.slice_bytes / 2, kLeastSliceBytes);
  if (wait < limit / 4) group.slice_bytes = std::min(group.slice_bytes * 2, kMaxSliceBytes);
}

void MessageLink::release(const Sent& sent) {
  if (sent.stray && --peer_.stray_writes == 0) peer_.core->transfers.stir(peer_);
}

void MessageLink::acknowledge(const Sent& sent, Status status) {
  release(sent);
  const Leg& leg = *sent.slice.leg;
  Transfers& transfers = peer_.core->transfers;
  status == Status::done ? transfers.moved(leg, sent.slice.length) : transfers.fail(*leg.operation, error_of(status));
}

void MessageLink::abandon(const Leg& leg) {
  Class& group = classes_[class_of(leg)];
  drop_ended(group);
  if (leg.action != Action::write) return;
  for (Track& track : group.tracks) {
    for (Sent& sent : track.sent) {
      if (sent.slice.leg.get() == &leg && !std::exchange(sent.stray, true)) ++peer_.stray_writes;
    }
  }
}

Instant MessageLink::oldest_progress(const Class& group) {
  Instant oldest = kNever;
  for (const Track& track : group.tracks) {
    if (!track.sent.empty()) oldest = std::min(oldest, track.lane->last_progress());
  }
  return oldest;
}

bool MessageLink::is_still_silent(const Class& group) {
  return group.fell_silent != kNever &&
         std::ranges::none_of(group.tracks, [](const Track& track) { return track.lane && track.lane->has_heard(); });
}

Instant MessageLink::last_progress(const Leg& leg) const {
  const Class& group = classes_[class_of(leg)];
  if (is_still_silent(group)) return group.fell_silent;
  const Instant oldest = oldest_progress(group);
  // With nothing sent, it waits for a fence.
  return oldest == kNever ? std::max(group.last_reply, peer_.calls.last_answer()) : oldest;
}

Instant MessageLink::progress_of_strays() const {
  Instant oldest = kNever;
  for (const Class& group : classes_) {
    for (const Track& track : group.tracks) {
      if (std::ranges::any_of(track.sent, &Sent::stray)) oldest = std::min(oldest, track.lane->last_progress());
    }
  }
  return oldest;
}

bool MessageLink::may_replace(const Class& group) const {
  return !backend_.may_stall() && group.failures < kMostReplacements;
}

Instant MessageLink::silent_since() const {
  Instant oldest = kNever;
  for (const Class& group : classes_) {
    if (may_replace(group)) oldest = std::min(oldest, oldest_progress(group));
  }
  return oldest;
}

void MessageLink::replace_silent(Instant cutoff) {
  Class* culprit = nullptr;
  for (Class& group : classes_) {
    if (!may_replace(group) || oldest_progress(group) >= cutoff) continue;
    if (!is_still_silent(group)) group.fell_silent = oldest_progress(group);
    culprit = &group;
  }
  if (culprit) lanes_failed(*culprit, {Fault::timeout, kSilent});
}

bool MessageLink::interrupt() {
  if (probe_) std::exchange(probe_, nullptr)->stop();
  bool in_flight = false;
  for (Class& group : classes_) {
    for (Track& track : group.tracks) {
      if (track.lane) std::exchange(track.lane, nullptr)->stop();
      for (; !track.sent.empty(); track.sent.pop_back()) {
        const Sent& sent = track.sent.back();
        release(sent);
        group.queue.push_front(sent.slice.leg->nbytes(), sent.slice);
        in_flight = true;
      }
    }
    group.queue.erase_if([](const Slice& slice) { return slice.leg->gate->closed(); });
  }
  return in_flight;
}

void MessageLink::lane_ended(const RequestLane& lane, const Error& why) {
  const auto [group, track] = find(lane);
  if (!track) return;
  if (track->sent.empty() && group->queue.empty()) {
    track->lane.reset();
    return;
  }
  lanes_failed(*group, why);
}

void MessageLink::lanes_failed(Class& culprit, const Error& why) {
  peer_.trouble = why.what();
  redial_ = Clock::now() + kRedialPause;
  interrupt_links(peer_);
  // Even if nothing was in flight: the fence's answer is what tells a dead peer from a broken lane.
  owe_fence(peer_);
  if (++culprit.failures >= backend_.stream_attempts() || why.fault() == Fault::no_route) {
    backoff_.strike();
    go_down(why);
    for (Class& group : classes_) {
      for (const Slice& slice : group.queue.take_all()) {
        peer_.core->transfers.strand(*slice.leg, slice.offset, slice.length, group.last_reply);
      }
    }
  }
  resume_links(peer_);
}

void MessageLink::tend(Instant now) {
  const Instant cutoff = now - stall_limit(peer_.core->settings);
  if (probe_ && probe_->last_progress() < cutoff) probe_ended(*probe_, Error(Fault::timeout, kSilent));
  if (outage() && !probe_ && backoff_.due(now) && peer_.session) {
    probe_ = std::make_shared<ProbeLane>(*this, peer_.shared_from_this(), backend_);
    probe_->wake();
  }
  if (!backend_.may_stall()) return;
  for (Class& group : classes_) {
    if (oldest_progress(group) >= cutoff) continue;
    if (!group.express) group.slice_bytes = kLeastSliceBytes;
    lanes_failed(group, {Fault::timeout, kSilent});
  }
}

void MessageLink::probe_ended(const Lane& probe, const std::optional<Error>& why) {
  if (probe_.get() != &probe) return;
  std::exchange(probe_, nullptr)->stop();
  if (why) {
    backoff_.miss(peer_.core->settings.timeout);
    go_down(*why);
  } else {
    for (Class& group : classes_) group.failures = 0;
    come_up();
  }
}

std::size_t MessageLink::connections() const {
  std::size_t count = 0;
  for (const Class& group : classes_) {
    for (const Track& track : group.tracks) count += track.lane ? 1U : 0U;
  }
  return count;
}

}  // namespace crossdock
