#include "engine/core/messages/message_link.h"

#include "engine/core/core.h"
#include "engine/core/fences.h"
#include "engine/core/messages/probe_lane.h"

namespace crossdock {
namespace {

constexpr Duration kRedialPause = 20ms;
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
}

Posted MessageLink::post(const std::shared_ptr<const Leg>& leg, bool may_copy) {
  Class& group = classes_[class_of(*leg)];
  group.queue.push_back({leg, 0, leg->nbytes()});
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
  Slice rest = std::move(group.queue.front());
  group.queue.pop_front();
  const std::uint64_t most = rest.leg->remote.fit(rest.offset, std::min(rest.length, kMaxSliceBytes), kMaxSliceRuns);
  Slice slice{rest.leg, rest.offset, rest.leg->uniform_length(rest.offset, most)};
  rest.offset += slice.length;
  rest.length -= slice.length;
  if (rest.length > 0) requeue(group.queue, std::move(rest));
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
  }

  // With several lanes, each takes a little at a time, so that the first to wake doesn't take it all.
  const std::size_t share = group->tracks.size() > 1 ? 2 : kMaxQueueDepth;
  std::vector<Slice> slices;
  for (drop_ended(*group); !group->queue.empty() && track->sent.size() < peer_.core->settings.queue_depth;
       drop_ended(*group)) {
    if (slices.size() == share) break;
    if (track->sent.empty()) track->lane->note_progress();
    track->sent.push_back({slices.emplace_back(cut(*group))});
  }
  return slices;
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

Instant MessageLink::last_progress(const Leg& leg) const {
  const Class& group = classes_[class_of(leg)];
  Instant oldest = kNever;
  for (const Track& track : group.tracks) {
    if (!track.sent.empty()) oldest = std::min(oldest, track.lane->last_progress());
  }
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

bool MessageLink::interrupt() {
  if (probe_) std::exchange(probe_, nullptr)->stop();
  bool in_flight = false;
  for (Class& group : classes_) {
    for (Track& track : group.tracks) {
      if (track.lane) std::exchange(track.lane, nullptr)->stop();
      for (; !track.sent.empty(); track.sent.pop_back()) {
        release(track.sent.back());
        group.queue.push_front(std::move(track.sent.back().slice));
        in_flight = true;
      }
    }
    std::erase_if(group.queue, [](const Slice& slice) { return slice.leg->gate->closed(); });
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
      for (const Slice& slice : std::exchange(group.queue, {})) {
        peer_.core->transfers.strand(*slice.leg, slice.offset, slice.length, group.last_reply);
      }
    }
  }
  resume_links(peer_);
}

void MessageLink::tend(Instant now) {
  const Duration timeout = peer_.core->settings.timeout;
  if (probe_ && now - probe_->last_progress() > timeout) probe_ended(*probe_, Error(Fault::timeout, kSilent));
  if (outage() && !probe_ && backoff_.due(now) && peer_.session) {
    probe_ = std::make_shared<ProbeLane>(*this, peer_.shared_from_this(), backend_);
    probe_->wake();
  }
  if (!backend_.may_stall()) return;
  const auto stalled = [&](const Track& track) {
    return !track.sent.empty() && now - track.lane->last_progress() > timeout / 3;
  };
  for (Class& group : classes_) {
    if (std::ranges::any_of(group.tracks, stalled)) lanes_failed(group, {Fault::timeout, kSilent});
  }
}

void MessageLink::probe_ended(const Lane& probe, const std::optional<Error>& why) {
  if (probe_.get() != &probe) return;
  std::exchange(probe_, nullptr)->stop();
  if (why) {
    backoff_.miss();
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
