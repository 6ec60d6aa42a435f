#include "engine/rdma/rail_link.h"

#include "engine/memory/region.h"
#include "engine/os/cursor.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// A work request costs about as much as copying this many bytes at both ends.
constexpr std::uint64_t kTinyRun = 512;
// This many work requests cost about as much as waking the owner's thread.
constexpr std::uint64_t kManyRuns = 256;
// After this many failures with no bulk data moved, all rails count as failed.
constexpr unsigned kMaxFailuresWithoutData = 3;

bool is_worth_packing(const SubTransfer& sub_transfer) {
  const std::uint64_t runs = std::max(sub_transfer.local.runs(), sub_transfer.owner_runs());
  return runs >= kManyRuns && sub_transfer.nbytes() / runs < kTinyRun;
}

// Returns the local buffers, indexed by the tags of the sub-transfer's local layout. Those of unused regions are null.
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

/// Hands a closed striper's unfinished jobs back to the engine when it is destroyed. The link and each rail of that
/// striper share it, so the jobs are retried only once no old queue pair can touch their memory.
struct RailLink::UnfinishedJobs {
  explicit UnfinishedJobs(LinkHost& its_host) : host(its_host) {}
  UnfinishedJobs(const UnfinishedJobs&) = delete;
  UnfinishedJobs& operator=(const UnfinishedJobs&) = delete;

  ~UnfinishedJobs() {
    for (const auto& job : jobs) {
      const SubTransfer& sub_transfer = *job->sub_transfer;
      host.completed(sub_transfer, job->finished_bytes, 0);
      host.reroute(sub_transfer, job->finished_bytes, sub_transfer.nbytes() - job->finished_bytes, last_progress);
    }
  }

  LinkHost& host;
  std::list<std::shared_ptr<Striper::Job>> jobs;
  Instant last_progress;
};

RailLink::RailLink(LinkHost& host, std::string_view transport, NicSet& nics)
    : PeerLink(host, transport, "one-sided"), nics_(nics) {}

// A rail keeps its peer alive, so a link that still has one is being destroyed under the peer's lock.
// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
RailLink::~RailLink() {
  for (auto& [pair, status] : rails_) drop_rail(status);
}

bool RailLink::declines(const SubTransfer& sub_transfer) const {
  const auto is_unreachable = [&](const auto& buffer) { return buffer && !nics_.gpu_failure(*buffer).empty(); };
  return is_worth_packing(sub_transfer) ||
         (sub_transfer.place.on_gpu() && std::ranges::any_of(buffers_of(sub_transfer), is_unreachable));
}

// Returns null if the local memory must be registered first.
std::shared_ptr<Striper::Job> RailLink::job_for(const std::shared_ptr<const SubTransfer>& sub_transfer) const {
  auto job = std::make_shared<Striper::Job>(sub_transfer);
  const auto buffers = buffers_of(*sub_transfer);
  for (std::size_t tag = 0; tag < buffers.size(); ++tag) {
    job->keys.push_back(buffers[tag] ? nics_.local_keys(*buffers[tag]) : nullptr);
    if (!buffers[tag] || job->keys.back()) continue;
    job->keys.clear();
    const bool use_bounce_buffers = (*sub_transfer->regions)[tag]->borrowed && !sub_transfer->place.on_gpu() &&
                                    sub_transfer->nbytes() <= kInlineBytes;
    return use_bounce_buffers ? job : nullptr;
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
    for (const NicPair pair : pairs_for(nics_.addresses(), their_nics_, affinity)) rails_[pair];
    all_started_ = false;
  }

  std::shared_ptr<os::Task> task = striper()->add(std::move(job), affinity);
  if (!all_started_) progress(Clock::now());
  return task;
}

const std::shared_ptr<Striper>& RailLink::striper() {
  if (!striper_) {
    striper_ = std::make_shared<Striper>();
    unfinished_jobs_ = std::make_shared<UnfinishedJobs>(host_);
  }
  return striper_;
}

// Registers one piece in each step, so that a huge buffer doesn't keep others from the blocking pool. The guard keeps
// the memory alive during a step.
void RailLink::ensure_registered(const std::shared_ptr<const SubTransfer>& sub_transfer) {
  registering_.insert(sub_transfer.get());
  std::make_shared<os::FunctionTask>(peer().context().blocking_pool, [this, sub_transfer,
                                                                      alive = peer().shared_from_this(),
                                                                      buffers = buffers_of(*sub_transfer)] {
    std::string failure;
    try {
      const AccessGuard::Ref access = AccessGuard::enter(sub_transfer->guard);
      for (const auto& buffer : buffers) {
        if (!access || !buffer || nics_.local_keys(*buffer)) continue;
        nics_.ensure_registered(*buffer, NicSet::Use::local);
        return os::Next::again();
      }
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::scoped_lock lock(alive->mutex());
    on_registered(sub_transfer, failure);
    return os::Next::finished();
  })->wake();
}

// The sub-transfer is routed again, because the link or the route may have changed during the registration.
void RailLink::on_registered(const std::shared_ptr<const SubTransfer>& sub_transfer, const std::string& failure) {
  registering_.erase(sub_transfer.get());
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
  if (registering_.contains(&sub_transfer)) return kNever;
  const Instant moved = striper_ ? std::max(last_progress_, striper_->last_progress()) : last_progress_;
  // A sub-transfer that another link has handed back needs time for the first rail to connect. Until then, the peer's
  // replies count as progress.
  return connections() > 0 || failures_without_data_ > 0 ? moved : std::max(moved, host_.status().last_reply);
}

void RailLink::resume() { progress(Clock::now()); }

void RailLink::progress(Instant now) {
  if (all_started_ || (!striper_ && !outage()) || !host_.status().connected || !host_.fenced()) return;
  all_started_ = true;
  for (auto& [pair, status] : rails_) {
    if (!status.rail && status.backoff.due(now)) {
      const std::shared_ptr<Striper>& shared = striper();
      status.rail = std::make_shared<Rail>(*this, peer(), nics_, pair, shared, unfinished_jobs_);
      status.rail->wake();
    }
    all_started_ &= status.rail != nullptr;
  }
}

RailLink::RailStatus* RailLink::status_of(const Rail& rail) {
  RailStatus& status = rails_.at(rail.pair());
  return status.rail.get() == &rail ? &status : nullptr;
}

void RailLink::rail_opened(const Rail& rail, std::string address) {
  RailStatus* status = status_of(rail);
  if (!status) return;
  const RailCall request{std::string(transport()), host_.status().epoch, rail.pair(),
                         static_cast<std::uint8_t>(settings().rdma_queue_pairs), std::move(address)};
  status->call = host_.call(CallKind::rail, request.encode(),
                            [this, status](const RpcReply& reply) { on_rail_reply(*status, reply); });
}

void RailLink::on_rail_reply(RailStatus& status, const RpcReply& reply) {
  if (!reply.error) return status.rail->connect(std::string(reply.frame->body.rest()));
  if (reply.from_peer())
    return rail_failed(*status.rail, {reply.error->fault(), fmt::format("the peer: {}", reply.error->what())}, false);
  stop_rail(status);  // The owner didn't reply, which doesn't mean that the rail is at fault.
}

void RailLink::rail_came_up(const Rail& rail) {
  RailStatus* status = status_of(rail);
  if (!status) return;
  status->up = status->has_been_up = true;
  status->failure.reset();
  come_up();
}

void RailLink::rail_failed(const Rail& rail, const Error& why, bool was_up) {
  RailStatus* status = status_of(rail);
  if (!status) return;
  // If this pair has never connected while others have, its two NICs are most likely on separate networks.
  const bool unreachable = !status->has_been_up && connections() > 0;
  was_up || unreachable ? status->backoff.failed_in_use() : status->backoff.probe_failed(settings().timeout);
  status->failure.emplace(why.fault(), fmt::format("{}: {}", describe(rail.pair()), why.what()));
  stop_rail(*status);
  if (was_up) {
    peer().warn(fmt::format("a rail to {} has failed, {}", peer().label(), status->failure->what()));
    // Rails can pass their probe and still carry no data, as when a switch's MTU is too small. All of them are then at
    // fault.
    failures_without_data_ = striper_->has_moved_bulk() ? 0 : failures_without_data_ + 1;
    for (auto& [pair, other] : rails_) {
      if (failures_without_data_ < kMaxFailuresWithoutData || other.failure) continue;
      other.failure = status->failure;
      other.backoff.failed_in_use();
    }
    host_.interrupt_links(false);
    host_.resume_links();
  }
  if (striper_) striper_->drop_ended();

  const Error* outage = nullptr;
  for (const auto& [pair, other] : rails_) {
    if (!other.failure) return;
    if (!outage || outage->fault() == Fault::no_route) outage = &*other.failure;
  }
  go_down(*outage);
  if (!striper_ || striper_->idle()) return;
  interrupt();  // No rail is up, so nothing is in flight, and no fence is needed.
}

void RailLink::stop_rail(RailStatus& status) {
  if (status.call) host_.abandon(*std::exchange(status.call, nullptr));
  drop_rail(status);
  status.up = false;
  all_started_ = false;
}

// A rail normally destroys its queue pairs on the connect pool. Once the endpoint's threads have stopped, the link
// holds the last reference instead, and must not drop it under the lock.
void RailLink::drop_rail(RailStatus& status) {
  if (!status.rail) return;
  status.rail->stop();
  peer().mutex().after_unlock([rail = std::move(status.rail)] {});
}

bool RailLink::interrupt() {
  if (!striper_) return false;
  last_progress_ = std::max(last_progress_, striper_->last_progress());
  unfinished_jobs_->jobs = std::exchange(striper_, nullptr)->close();
  unfinished_jobs_->last_progress = last_progress_;
  const bool in_flight =
      std::ranges::any_of(unfinished_jobs_->jobs, [](const auto& job) { return !job->window.empty(); });
  for (auto& [pair, status] : rails_) stop_rail(status);
  unfinished_jobs_.reset();
  return in_flight;
}

std::size_t RailLink::connections() const {
  return static_cast<std::size_t>(std::ranges::count_if(rails_, [](const auto& status) { return status.second.up; }));
}

std::string RailLink::describe(NicPair pair) const {
  return fmt::format("{} to {}", nics_.addresses()[pair.ours].name, their_nics_[pair.theirs].name);
}

std::vector<std::string> RailLink::condition() const {
  std::vector<std::string> lines;
  for (const auto& [pair, status] : rails_) {
    lines.push_back(status.failure
                        ? fmt::format("down from {}", status.failure->what())
                        : fmt::format("{}{}", status.up ? "up from " : "not connected from ", describe(pair)));
  }
  return lines;
}

}  // namespace crossdock
