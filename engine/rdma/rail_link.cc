#include "engine/rdma/rail_link.h"

#include "engine/memory/region.h"
#include "engine/os/cursor.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// A work request costs about as much as copying this many bytes at both ends,
constexpr std::uint64_t kTinyRun = 512;
// and this many of them as much as waking the owner's thread.
constexpr std::uint64_t kManyRuns = 256;
constexpr unsigned kMostFruitless = 3;

bool is_worth_packing(const SubTransfer& sub_transfer) {
  const std::uint64_t runs = std::max(sub_transfer.local.runs(), sub_transfer.owner_runs());
  return runs >= kManyRuns && sub_transfer.nbytes() / runs < kTinyRun;
}

// By the tags of the sub_transfer's local layout; null for the regions that it doesn't use.
std::vector<std::shared_ptr<const Buffer>> buffers_of(const SubTransfer& sub_transfer) {
  const Span::Sources& regions = *sub_transfer.regions;
  std::vector<std::shared_ptr<const Buffer>> buffers(regions.size());
  for (const Pattern& pattern : sub_transfer.local.patterns()) {
    if (!buffers[pattern.tag]) buffers[pattern.tag] = regions[pattern.tag]->buffer();
  }
  return buffers;
}

const RemoteKeys& first_keys_of(const SubTransfer& sub_transfer) {
  const Cursor first(sub_transfer.remote);
  const Target& target = *sub_transfer.targets[first.tag()];
  return keys_of(target, target.located.find(first.address())->tag);
}

}  // namespace

/// Hands a striper's unfinished jobs back to the core, once the last of its rails has let go.
struct RailLink::Parting {
  explicit Parting(LinkHost& its_host) : host(its_host) {}
  Parting(const Parting&) = delete;
  Parting& operator=(const Parting&) = delete;

  ~Parting() {
    for (const auto& job : jobs) {
      const SubTransfer& sub_transfer = *job->sub_transfer;
      host.completed(sub_transfer, job->published, 0);
      host.reroute(sub_transfer, job->published, sub_transfer.nbytes() - job->published, last_progress);
    }
  }

  LinkHost& host;
  std::list<std::shared_ptr<Striper::Job>> jobs;
  Instant last_progress;
};

RailLink::RailLink(LinkHost& host, std::string_view transport, NicSet& nics)
    : PeerLink(host, transport, "one-sided"), nics_(nics) {}

bool RailLink::declines(const SubTransfer& sub_transfer) const {
  const auto is_refused = [&](const auto& buffer) { return buffer && !nics_.refusal(*buffer).empty(); };
  return is_worth_packing(sub_transfer) ||
         (sub_transfer.place.on_gpu() && std::ranges::any_of(buffers_of(sub_transfer), is_refused));
}

// Null if the memory must be registered first.
std::shared_ptr<Striper::Job> RailLink::job_for(const std::shared_ptr<const SubTransfer>& sub_transfer) const {
  auto job = std::make_shared<Striper::Job>(sub_transfer);
  const auto buffers = buffers_of(*sub_transfer);
  for (std::size_t tag = 0; tag < buffers.size(); ++tag) {
    job->keys.push_back(buffers[tag] ? nics_.local_keys(*buffers[tag]) : nullptr);
    if (!buffers[tag] || job->keys.back()) continue;
    job->keys.clear();
    const bool bounces = (*sub_transfer->regions)[tag]->borrowed && !sub_transfer->place.on_gpu() &&
                         sub_transfer->nbytes() <= kInlineBytes;
    return bounces ? job : nullptr;
  }
  return job;
}

Posted RailLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  std::shared_ptr<Striper::Job> job = job_for(sub_transfer);
  if (!job) {
    ensure_registered(sub_transfer);
    return {};
  }
  return {.task = submit(std::move(job)),
          .start_here = may_copy,
          .spin = sub_transfer->nbytes() <= (1 << 20) ? 200us : 0us};
}

std::shared_ptr<os::Task> RailLink::submit(std::shared_ptr<Striper::Job> job) {
  const SubTransfer& sub_transfer = *job->sub_transfer;
  const RemoteKeys& theirs = first_keys_of(sub_transfer);
  const Affinity affinity{job->keys.empty() ? Distances{} : job->keys[Cursor(sub_transfer.local).tag()]->distances,
                          theirs.distances};
  if (their_nics_.empty()) their_nics_ = theirs.addresses;
  if (affinities_.insert(affinity).second) {
    for (const NicPair pair : pairs_for(nics_.addresses(), their_nics_, affinity)) tracks_[pair];
    all_started_ = false;
  }

  std::shared_ptr<os::Task> task = striper()->add(std::move(job), affinity);
  if (!all_started_) progress(Clock::now());
  return task;
}

const std::shared_ptr<Striper>& RailLink::striper() {
  if (!striper_) {
    striper_ = std::make_shared<Striper>();
    parting_ = std::make_shared<Parting>(host_);
  }
  return striper_;
}

void RailLink::ensure_registered(const std::shared_ptr<const SubTransfer>& sub_transfer) {
  enrolling_.insert(sub_transfer.get());
  std::make_shared<os::FunctionTask>(peer().context().blocking_pool, [this, sub_transfer,
                                                                      alive = peer().shared_from_this(),
                                                                      buffers = buffers_of(*sub_transfer)] {
    std::string failure;
    try {
      const AccessGuard::Ref pass = AccessGuard::enter(sub_transfer->guard);
      for (const auto& buffer : buffers) {
        if (!pass || !buffer || nics_.local_keys(*buffer)) continue;
        nics_.ensure_registered(*buffer, NicSet::Use::here);
        return os::Next::again();
      }
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::scoped_lock lock(alive->mutex());
    on_enrolled(sub_transfer, failure);
    return os::Next::finished();
  })->wake();
}

// The sub_transfer is routed anew, as much may have changed meanwhile.
void RailLink::on_enrolled(const std::shared_ptr<const SubTransfer>& sub_transfer, const std::string& failure) {
  enrolling_.erase(sub_transfer.get());
  if (sub_transfer->guard->closed()) return;
  if (!failure.empty() && sub_transfer->place.on_gpu()) {
    peer().warn(fmt::format("transfers with {} over {} go through pinned memory here: {}", peer().label(), transport(),
                            failure));
  } else if (!failure.empty()) {
    const std::string why = fmt::format("{}: {}", transport(), failure);
    host_.exclude_backend(*sub_transfer, why);
    peer().warn(fmt::format("transfers with {} can't use {}", peer().label(), why));
  }
  host_.reroute(*sub_transfer, 0, sub_transfer->nbytes(), Clock::now());
}

Instant RailLink::last_progress(const SubTransfer& sub_transfer) const {
  if (enrolling_.contains(&sub_transfer)) return kNever;
  const Instant moved = striper_ ? std::max(last_progress_, striper_->last_progress()) : last_progress_;
  // A sub_transfer that another link has handed back needs time for the first rail to be made.
  return connections() > 0 || fruitless_ > 0 ? moved : std::max(moved, host_.status().last_reply);
}

void RailLink::resume() { progress(Clock::now()); }

void RailLink::progress(Instant now) {
  if (all_started_ || (!striper_ && !outage()) || !host_.status().connected || !host_.fenced()) return;
  all_started_ = true;
  for (auto& [pair, track] : tracks_) {
    if (!track.rail && track.backoff.due(now)) {
      const std::shared_ptr<Striper>& shared = striper();
      track.rail = std::make_shared<Rail>(*this, peer(), nics_, pair, shared, parting_);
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
  const RailCall request{std::string(transport()), host_.status().epoch, rail.pair(),
                         static_cast<std::uint8_t>(settings().rdma_queue_pairs), std::move(card)};
  track->call =
      host_.call(CallKind::rail, request.encode(), [this, track](const RpcReply& reply) { on_answer(*track, reply); });
}

void RailLink::on_answer(Track& track, const RpcReply& reply) {
  if (!reply.error) return track.rail->join(std::string(reply.frame->body.rest()));
  if (reply.from_peer())
    return rail_failed(*track.rail, {reply.error->fault(), fmt::format("the peer: {}", reply.error->what())}, false);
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
  was_up || hopeless ? track->backoff.failed_in_use() : track->backoff.probe_failed(settings().timeout);
  track->trouble.emplace(why.fault(), fmt::format("{}: {}", title(rail.pair()), why.what()));
  give_up(*track);
  if (was_up) {
    peer().warn(fmt::format("a rail to {} has failed, {}", peer().label(), track->trouble->what()));
    // Rails can pass their proof and carry no data, as when a switch's MTU is too small. They are all at fault then.
    fruitless_ = striper_->has_moved_bulk() ? 0 : fruitless_ + 1;
    for (auto& [pair, other] : tracks_) {
      if (fruitless_ < kMostFruitless || other.trouble) continue;
      other.trouble = track->trouble;
      other.backoff.failed_in_use();
    }
    host_.interrupt_links(false);
    host_.resume_links();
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
  if (track.call) host_.abandon(*std::exchange(track.call, nullptr));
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
  return fmt::format("{} to {}", nics_.addresses()[pair.ours].name, their_nics_[pair.theirs].name);
}

std::vector<std::string> RailLink::condition() const {
  std::vector<std::string> lines;
  for (const auto& [pair, track] : tracks_) {
    lines.push_back(track.trouble ? fmt::format("down from {}", track.trouble->what())
                                  : fmt::format("{}{}", track.up ? "up from " : "not connected from ", title(pair)));
  }
  return lines;
}

}  // namespace crossdock
