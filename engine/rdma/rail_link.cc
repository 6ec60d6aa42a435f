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

void hand_back(LinkHost& host, const Striper::Job& job, Instant last_progress) {
  const SubTransfer& sub_transfer = *job.sub_transfer;
  host.completed(sub_transfer, job.finished_bytes, 0);
  host.reroute(sub_transfer, job.finished_bytes, sub_transfer.nbytes() - job.finished_bytes, last_progress);
}

}  // namespace

/// Hands a closed striper's unfinished jobs back to the engine when it is destroyed. The link and each rail of that
/// striper share it, so the jobs are retried only once no old queue pair can touch their memory.
struct RailLink::UnfinishedJobs {
  explicit UnfinishedJobs(LinkHost& its_host) : host(its_host) {}
  UnfinishedJobs(const UnfinishedJobs&) = delete;
  UnfinishedJobs& operator=(const UnfinishedJobs&) = delete;

  ~UnfinishedJobs() {
    for (const auto& job : jobs) hand_back(host, *job, last_progress);
  }

  LinkHost& host;
  std::list<std::shared_ptr<Striper::Job>> jobs;
  Instant last_progress;
};

RailLink::RailLink(LinkHost& host, std::string_view transport, NicSet& nics)
    : PeerLink(host, transport, "one-sided"),
      nics_(nics),
      fetcher_(host, transport, nics, std::bind_front(&RailLink::learn_their_nics, this)) {}

// A rail keeps its peer alive, so a link that still has one is being destroyed under the peer's lock.
// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
RailLink::~RailLink() {
  for (auto& [pair, status] : rails_) drop_rail(status);
}

bool RailLink::declines(const SubTransfer& sub_transfer) const {
  const auto is_unreachable = [&](const auto& buffer) { return buffer && !nics_.gpu_failure(*buffer).empty(); };
  return is_worth_packing(sub_transfer) ||
         (sub_transfer.place.on_gpu() && std::ranges::any_of(local_buffers_of(sub_transfer), is_unreachable));
}

// Returns null if the local memory must be registered first.
std::shared_ptr<Striper::Job> RailLink::job_for(const std::shared_ptr<const SubTransfer>& sub_transfer) const {
  auto job = std::make_shared<Striper::Job>(sub_transfer);
  const auto buffers = local_buffers_of(*sub_transfer);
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

// The first buffer on each side decides which NICs are nearest, and every buffer must have keys for those.
Posted RailLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  std::shared_ptr<Striper::Job> job = job_for(sub_transfer);
  if (!job) {
    fetcher_.register_local(sub_transfer, 0);
    return {};
  }
  const Cursor first(sub_transfer->remote);
  const Target& first_target = *sub_transfer->targets[first.tag()];
  const std::uint32_t first_buffer = first_target.located.find(first.address())->tag;
  const RemoteKeys& theirs = keys_of(first_target, first_buffer);
  learn_their_nics(theirs.addresses);

  const bool bounced = job->keys.empty();
  Affinity possible{bounced ? Distances{} : job->keys[Cursor(sub_transfer->local).tag()]->distances, theirs.distances};
  Affinity keyed = possible;
  for (const auto& keys : job->keys) {
    if (!keys) continue;
    possible.ours_usable &= ~keys->refused();
    keyed.ours_usable &= keys->present();
  }
  visit_remote_buffers(*sub_transfer, nics_, [&](const Target& target, std::uint32_t buffer) {
    possible.theirs_usable &= ~keys_of(target, buffer).refused();
    keyed.theirs_usable &= keys_of(target, buffer).present();
  });

  Choice& choice = choice_for({possible, bounced});
  if (choice.pairs.working.empty()) {
    peer().defer([this, sub_transfer, demand = Demand(possible, bounced)] { pass_on(*sub_transfer, demand); });
    return {};
  }
  if ((choice.pairs.ours & ~keyed.ours_usable) != 0) {
    fetcher_.register_local(sub_transfer, choice.pairs.ours);
    return {};
  }
  if ((choice.pairs.theirs & ~keyed.theirs_usable) != 0) {
    fetcher_.fetch_remote(sub_transfer, choice.pairs.theirs);
    return {};
  }
  if (choice.pairs.awaits_their_port && Clock::now() - their_nics_listed_ > settings().timeout / 2) {
    their_nics_listed_ = Clock::now();
    fetcher_.ask_for_nics(first_target, first_buffer);
  }

  open(choice);
  std::shared_ptr<os::Task> task = striper()->add(std::move(job), keyed);
  if (!all_started_) progress(Clock::now());
  return {.task = std::move(task), .start_here = may_copy, .spin = sub_transfer->nbytes() <= (1 << 20) ? 200us : 0us};
}

// The list may be older than what the link knows, so it can only make ports active.
void RailLink::learn_their_nics(const std::vector<NicAddress>& addresses) {
  if (their_nics_.empty()) {
    their_nics_ = addresses;
    their_nics_listed_ = Clock::now();
  }
  for (std::size_t index = 0; index < std::min(addresses.size(), their_nics_.size()); ++index) {
    if (their_nics_[index].active || !addresses[index].active) continue;
    their_nics_[index] = addresses[index];
    choices_.clear();
  }
}

RailLink::Choice& RailLink::choice_for(const Demand& demand) {
  if (const auto* current = &nics_.addresses(); std::exchange(our_nics_, current) != current) choices_.clear();
  if (const auto known = choices_.find(demand); known != choices_.end()) return known->second;
  Affinity affinity = demand.first;
  // Bounce buffers are equally near to every NIC, and too small to gain from several rails to one NIC of the peer.
  if (demand.second) affinity.ours = distances_to_matches(*our_nics_, their_nics_, affinity);
  const auto has_failed = [this](NicPair pair) { return rails_.contains(pair) && rails_.at(pair).failure; };
  return choices_[demand] = {choose_pairs(*our_nics_, their_nics_, affinity, has_failed)};
}

void RailLink::open(Choice& choice) {
  if (std::exchange(choice.opened, true)) return;
  for (const NicPair pair : choice.pairs.working) all_started_ &= !rails_.try_emplace(pair).second;
}

// No rail could carry the sub-transfer when it was posted. If that still holds, it takes the next transport.
void RailLink::pass_on(const SubTransfer& sub_transfer, const Demand& demand) {
  if (sub_transfer.guard->closed()) return;
  const PairChoice pairs = choice_for(demand).pairs;
  if (pairs.working.empty() && pairs.any_failed && connections() == 0) {
    go_down(outage_reason());
  } else if (pairs.working.empty()) {
    const std::string why =
        fmt::format("{}: no rail that works joins NICs that can register the two memories", transport());
    host_.exclude_backend(sub_transfer, why);
    peer().warn(fmt::format("some transfers with {} can't use {}", peer().label(), why));
  }
  host_.reroute(sub_transfer, 0, sub_transfer.nbytes(), last_progress_);
}

const std::shared_ptr<Striper>& RailLink::striper() {
  if (!striper_) {
    striper_ = std::make_shared<Striper>();
    unfinished_jobs_ = std::make_shared<UnfinishedJobs>(host_);
  }
  return striper_;
}

Instant RailLink::last_progress(const SubTransfer& sub_transfer) const {
  if (const std::optional<Instant> waiting = fetcher_.last_progress(sub_transfer)) return *waiting;
  const Instant moved = striper_ ? std::max(last_progress_, striper_->last_progress()) : last_progress_;
  // A sub-transfer that another link has handed back needs time for the first rail to connect. Until then, the peer's
  // replies count as progress.
  return connections() > 0 || failures_without_data_ > 0 ? moved : std::max(moved, host_.status().last_reply);
}

void RailLink::resume() { progress(Clock::now()); }

void RailLink::progress(Instant now) {
  if (all_started_ || (!striper_ && !outage()) || !host_.status().connected || !host_.fenced()) return;
  all_started_ = true;
  const auto working = std::ranges::count_if(rails_, [](const auto& entry) { return !entry.second.failure; });
  for (auto& [pair, status] : rails_) {
    if (!status.rail && status.backoff.due(now)) {
      const std::shared_ptr<Striper>& shared = striper();
      const RailTimeouts timeouts(settings(), working == (status.failure ? 0 : 1));
      status.rail = std::make_shared<Rail>(*this, peer(), nics_, pair, timeouts, shared, unfinished_jobs_);
      status.rail->wake();
    }
    all_started_ &= status.rail != nullptr;
  }
}

RailLink::RailStatus* RailLink::status_of(const Rail& rail) {
  const auto found = rails_.find(rail.pair());
  return found != rails_.end() && found->second.rail.get() == &rail ? &found->second : nullptr;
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
  if (std::exchange(status->failure, std::nullopt)) choices_.clear();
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
  choices_.clear();
  if (was_up) on_failure_in_use(*status->failure);
  if (outage()) go_down(outage_reason());
  if (!striper_) return;
  striper_->drop_ended();

  // The jobs that have keys only for rails that have failed are posted again, which opens spares for them.
  std::vector<NicPair> working;
  for (const auto& [pair, other] : rails_) {
    if (!other.failure) working.push_back(pair);
  }
  for (const auto& job : striper_->take_unroutable(working)) hand_back(host_, *job, last_progress_);
}

void RailLink::on_failure_in_use(const Error& why) {
  peer().warn(fmt::format("a rail to {} has failed, {}", peer().label(), why.what()));
  peer().set_last_failure(fmt::format("{}: {}", transport(), why.what()));
  last_failure_in_use_ = Clock::now();
  // Rails can pass their probe and still carry no data, as when a switch's MTU is too small. All of them are then at
  // fault.
  failures_without_data_ = striper_->has_moved_bulk() ? 0 : failures_without_data_ + 1;
  if (failures_without_data_ >= kMaxFailuresWithoutData) {
    for (auto& [pair, other] : rails_) {
      if (other.failure) continue;
      other.failure = why;
      other.backoff.failed_in_use();
    }
    go_down(why);
  }
  host_.interrupt_links(false);
  host_.resume_links();
}

const Error& RailLink::outage_reason() const {
  const Error* reason = nullptr;
  for (const auto& [pair, status] : rails_) {
    if (status.failure && (!reason || reason->fault() == Fault::no_route)) reason = &*status.failure;
  }
  assert(reason);
  return *reason;
}

void RailLink::rail_went_idle(const Rail& rail, const std::string& their_address) {
  RailStatus* status = status_of(rail);
  if (!status) return;
  const RailCall closing{std::string(transport()), host_.status().epoch, rail.pair(), 0, their_address};
  host_.call(CallKind::rail, closing.encode(), [](const RpcReply&) {});
  stop_rail(*status);
  rails_.erase(rail.pair());
  choices_.clear();
}

Duration RailLink::stall_timeout(bool is_up) const {
  const RailTimeouts timeouts(settings(), is_up && connections() <= 1);
  const bool has_spares = nics_.addresses().size() > 1 || their_nics_.size() > 1;
  // After a failure with no data moved, the link must learn within the transfers' timeout whether all rails are at
  // fault.
  const bool suspected = failures_without_data_ > 0 && Clock::now() - last_failure_in_use_ < settings().timeout &&
                         !(striper_ && striper_->has_moved_bulk());
  return (is_up ? suspected : has_spares) ? timeouts.trial : timeouts.stall;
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
