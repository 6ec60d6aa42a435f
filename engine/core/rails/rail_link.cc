#include "engine/core/rails/rail_link.h"

#include "engine/core/core.h"
#include "engine/core/fences.h"
#include "engine/os/cursor.h"

namespace crossdock {
namespace {

// A work request costs about as much as copying this many bytes at both ends,
constexpr std::uint64_t kTinyRun = 512;
// and this many of them as much as waking the owner's thread.
constexpr std::uint64_t kManyRuns = 256;
constexpr unsigned kMostFruitless = 3;

bool is_worth_packing(const Leg& leg) {
  const std::uint64_t runs = std::max(leg.local.runs(), leg.owner_runs());
  return runs >= kManyRuns && leg.nbytes() / runs < kTinyRun;
}

// By the tags of the leg's local layout; null for the regions that it doesn't use.
std::vector<std::shared_ptr<const Buffer>> buffers_of(const Leg& leg) {
  const Span::Sources& regions = leg.operation->regions;
  std::vector<std::shared_ptr<const Buffer>> buffers(regions.size());
  for (const Pattern& pattern : leg.local.patterns()) {
    if (!buffers[pattern.tag]) buffers[pattern.tag] = regions[pattern.tag]->hold->registration.buffer();
  }
  return buffers;
}

const RemoteKeys& first_keys_of(const Leg& leg) {
  const Cursor first(leg.remote);
  const Routing& routing = routing_of(*leg.targets[first.tag()]);
  return *static_cast<const RemoteKeys*>(
      routing.choices[routing.located.find(first.address())->tag]->route.mapping.get());
}

}  // namespace

/// Hands a striper's unfinished jobs back to the core, once the last of its rails has let go.
struct RailLink::Parting {
  explicit Parting(Core& endpoint) : core(endpoint) {}
  Parting(const Parting&) = delete;
  Parting& operator=(const Parting&) = delete;

  ~Parting() {
    for (const auto& job : jobs) {
      const Leg& leg = *job->leg;
      core.transfers.moved(leg, job->published);
      core.transfers.strand(leg, job->published, leg.nbytes() - job->published, last_progress);
    }
  }

  Core& core;
  std::list<std::shared_ptr<Striper::Job>> jobs;
  Instant last_progress;
};

RailLink::RailLink(PeerState& peer, Backend& backend) : PeerLink(peer, backend, "one-sided"), nics_(*backend.nics()) {}

bool RailLink::declines(const Leg& leg) const {
  const auto is_refused = [&](const auto& buffer) { return buffer && !nics_.refusal(*buffer).empty(); };
  return is_worth_packing(leg) || (leg.place.on_gpu() && std::ranges::any_of(buffers_of(leg), is_refused));
}

// Null if the memory must be registered first.
std::shared_ptr<Striper::Job> RailLink::job_for(const std::shared_ptr<const Leg>& leg) const {
  auto job = std::make_shared<Striper::Job>(leg);
  const auto buffers = buffers_of(*leg);
  for (std::size_t tag = 0; tag < buffers.size(); ++tag) {
    job->keys.push_back(buffers[tag] ? nics_.local_keys(*buffers[tag]) : nullptr);
    if (!buffers[tag] || job->keys.back()) continue;
    job->keys.clear();
    const bool bounces =
        leg->operation->regions[tag]->borrowed && !leg->place.on_gpu() && leg->nbytes() <= kInlineBytes;
    return bounces ? job : nullptr;
  }
  return job;
}

Posted RailLink::post(const std::shared_ptr<const Leg>& leg, bool may_copy) {
  std::shared_ptr<Striper::Job> job = job_for(leg);
  if (!job) {
    enrol(leg);
    return {};
  }
  return {.task = submit(std::move(job)), .start_here = may_copy, .spin = leg->nbytes() <= (1 << 20) ? 200us : 0us};
}

std::shared_ptr<os::Task> RailLink::submit(std::shared_ptr<Striper::Job> job) {
  const Leg& leg = *job->leg;
  const RemoteKeys& theirs = first_keys_of(leg);
  const Affinity affinity{job->keys.empty() ? Distances{} : job->keys[Cursor(leg.local).tag()]->distances,
                          theirs.distances};
  if (their_nics_.empty()) their_nics_ = theirs.addresses;
  if (affinities_.insert(affinity).second) {
    for (const NicPair pair : pairs_for(nics_.addresses(), their_nics_, affinity)) tracks_[pair];
    all_started_ = false;
  }

  std::shared_ptr<os::Task> task = striper()->add(std::move(job), affinity);
  if (!all_started_) tend(Clock::now());
  return task;
}

const std::shared_ptr<Striper>& RailLink::striper() {
  if (!striper_) {
    striper_ = std::make_shared<Striper>();
    parting_ = std::make_shared<Parting>(*peer_.core);
  }
  return striper_;
}

void RailLink::enrol(const std::shared_ptr<const Leg>& leg) {
  enrolling_.insert(leg.get());
  std::make_shared<os::FunctionTask>(peer_.core->chores, [this, leg, alive = peer_.shared_from_this(),
                                                          buffers = buffers_of(*leg)] {
    std::string failure;
    try {
      const Gate::Pass pass = Gate::enter(leg->gate);
      for (const auto& buffer : buffers) {
        if (!pass || !buffer || nics_.local_keys(*buffer)) continue;
        nics_.enrol(*buffer, Nics::Use::here);
        return os::Next::again();
      }
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::scoped_lock lock(alive->core->mutex);
    on_enrolled(leg, failure);
    return os::Next::finished();
  })->wake();
}

// The leg is routed anew, as much may have changed meanwhile.
void RailLink::on_enrolled(const std::shared_ptr<const Leg>& leg, const std::string& failure) {
  enrolling_.erase(leg.get());
  Operation& operation = *leg->operation;
  if (operation.ending()) return;
  if (!failure.empty() && leg->place.on_gpu()) {
    peer_.warn(
        cat("transfers with ", peer_.label(), " over ", transport(), " go through pinned memory here: ", failure));
  } else if (!failure.empty()) {
    operation.shunned |= peer_.core->only(backend_);
    operation.why_shunned = cat(transport(), ": ", failure);
    peer_.warn(cat("transfers with ", peer_.label(), " can't use ", operation.why_shunned));
  }
  peer_.core->transfers.strand(*leg, 0, leg->nbytes(), Clock::now());
}

Instant RailLink::last_progress(const Leg& leg) const {
  if (enrolling_.contains(&leg)) return kNever;
  const Instant moved = striper_ ? std::max(last_progress_, striper_->last_progress()) : last_progress_;
  // A leg that another link has handed back needs time for the first rail to be made.
  return connections() > 0 || fruitless_ > 0 ? moved : std::max(moved, peer_.calls.last_answer());
}

void RailLink::resume() { tend(Clock::now()); }

void RailLink::tend(Instant now) {
  if (all_started_ || (!striper_ && !outage()) || !peer_.session || !fenced(peer_)) return;
  all_started_ = true;
  for (auto& [pair, track] : tracks_) {
    if (!track.rail && track.backoff.due(now)) {
      const std::shared_ptr<Striper>& shared = striper();
      track.rail = std::make_shared<Rail>(*this, peer_.shared_from_this(), pair, shared, parting_);
      track.rail->wake();
    }
    all_started_ &= track.rail != nullptr;
  }
}

RailLink::Track* RailLink::track_of(const Rail& rail) {
  Track& track = tracks_.at(rail.pair());
  return track.rail.get() == &rail ? &track : nullptr;
}

void RailLink::rail_opened(const Rail& rail, std::string card) {
  Track* track = track_of(rail);
  if (!track) return;
  const RailRequest request{std::string(transport()), peer_.epoch, rail.pair(),
                            static_cast<std::uint8_t>(peer_.core->settings.rdma_queue_pairs), std::move(card)};
  track->call = peer_.calls.call(CallKind::rail, request.encode(),
                                 [this, track](const Answer& answer) { on_answer(*track, answer); });
}

void RailLink::on_answer(Track& track, const Answer& answer) {
  if (!answer.error) return track.rail->join(std::string(answer.frame->body.rest()));
  if (answer.session)
    return rail_failed(*track.rail, {answer.error->fault(), cat("the peer: ", answer.error->what())}, false);
  give_up(track);  // the owner is silent, which says nothing of the rail
}

void RailLink::rail_came_up(const Rail& rail) {
  Track* track = track_of(rail);
  if (!track) return;
  track->up = track->has_been_up = true;
  track->trouble.reset();
  come_up();
}

void RailLink::rail_failed(const Rail& rail, const Error& why, bool was_up) {
  Track* track = track_of(rail);
  if (!track) return;
  // Two NICs that never met, where others do, are most likely on separate networks.
  const bool hopeless = !track->has_been_up && connections() > 0;
  was_up || hopeless ? track->backoff.strike() : track->backoff.miss(peer_.core->settings.timeout);
  track->trouble.emplace(why.fault(), cat(title(rail.pair()), ": ", why.what()));
  give_up(*track);
  if (was_up) {
    peer_.warn(cat("a rail to ", peer_.label(), " has failed, ", track->trouble->what()));
    // Rails can pass their proof and carry no data, as when a switch's MTU is too small. They are all at fault then.
    fruitless_ = striper_->has_moved_bulk() ? 0 : fruitless_ + 1;
    for (auto& [pair, other] : tracks_) {
      if (fruitless_ < kMostFruitless || other.trouble) continue;
      other.trouble = track->trouble;
      other.backoff.strike();
    }
    interrupt_links(peer_);
    resume_links(peer_);
  }
  if (striper_) striper_->drop_ended();

  const Error* outage = nullptr;
  for (const auto& [pair, other] : tracks_) {
    if (!other.trouble) return;
    if (!outage || outage->fault() == Fault::no_route) outage = &*other.trouble;
  }
  go_down(*outage);
  if (!striper_ || striper_->idle()) return;
  interrupt();  // no rail is up, so nothing is in flight
}

void RailLink::give_up(Track& track) {
  if (track.call) peer_.calls.abandon(*std::exchange(track.call, nullptr));
  if (track.rail) std::exchange(track.rail, nullptr)->stop();
  track.up = false;
  all_started_ = false;
}

bool RailLink::interrupt() {
  if (!striper_) return false;
  last_progress_ = std::max(last_progress_, striper_->last_progress());
  parting_->jobs = std::exchange(striper_, nullptr)->close();
  parting_->last_progress = last_progress_;
  const bool in_flight = std::ranges::any_of(parting_->jobs, [](const auto& job) { return !job->window.empty(); });
  for (auto& [pair, track] : tracks_) give_up(track);
  parting_.reset();
  return in_flight;
}

std::size_t RailLink::connections() const {
  return static_cast<std::size_t>(std::ranges::count_if(tracks_, [](const auto& track) { return track.second.up; }));
}

std::string RailLink::title(NicPair pair) const {
  return cat(nics_.addresses()[pair.ours].name, " to ", their_nics_[pair.theirs].name);
}

std::vector<std::string> RailLink::condition() const {
  std::vector<std::string> lines;
  for (const auto& [pair, track] : tracks_) {
    lines.push_back(track.trouble ? cat("down from ", track.trouble->what())
                                  : cat(track.up ? "up from " : "not connected from ", title(pair)));
  }
  return lines;
}

}  // namespace crossdock
