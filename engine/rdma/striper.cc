#include "engine/rdma/striper.h"

#include "engine/wire/control_frames.h"

namespace crossdock {

void Striper::add_rail(std::shared_ptr<RailLoad> rail) {
  const std::scoped_lock lock(mutex_);
  rails_.push_back(std::move(rail));
}

void Striper::remove_rail(const RailLoad& rail) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(rails_, [&](const auto& other) { return other.get() == &rail; });
  for (const Flow& flow : flows_) wake_for(flow);
}

bool Striper::remove_if_unneeded(const RailLoad& rail) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::any_of(jobs_, [&](const auto& job) { return is_nearest(*job->flow, rail.pair); })) return false;
  std::erase_if(rails_, [&](const auto& other) { return other.get() == &rail; });
  return true;
}

bool Striper::is_nearest(const Flow& flow, NicPair pair) const {
  const Affinity& affinity = flow.affinity;
  return affinity.allows(pair) && std::ranges::none_of(rails_, [&](const auto& rail) {
           return affinity.cost(rail->pair) < affinity.cost(pair) && affinity.allows(rail->pair);
         });
}

void Striper::wake_for(const Flow& flow, const RailLoad* except) const {
  for (const auto& rail : rails_) {
    const std::shared_ptr<os::Task> task = rail->task.lock();
    if (task && rail.get() != except && is_nearest(flow, rail->pair)) task->wake();
  }
}

Striper::Queue& Striper::queue_of(const Job& job) { return job.flow->queues[job.keys.empty() ? 0 : 1]; }

std::shared_ptr<os::Task> Striper::add(std::shared_ptr<Job> job, const Affinity& affinity) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find(flows_, affinity, &Flow::affinity);
  Flow& flow = known != flows_.end() ? *known : flows_.emplace_back(affinity);
  job->flow = &flow;
  job->queued = true;
  job->list_entry = jobs_.insert(jobs_.end(), job);

  const RailLoad* least_busy = nullptr;
  ++rotation_;
  for (std::size_t index = 0; index < rails_.size(); ++index) {
    const RailLoad& rail = *rails_[(rotation_ + index) % rails_.size()];
    if ((!least_busy || rail.backlog < least_busy->backlog) && is_nearest(flow, rail.pair)) least_busy = &rail;
  }
  const std::uint64_t nbytes = job->sub_transfer->nbytes();
  if (nbytes > kInlineBytes) wake_for(flow, least_busy);
  Queue& queue = queue_of(*job);
  queue.push_back(nbytes, std::move(job));
  return least_busy ? least_busy->task.lock() : nullptr;
}

std::optional<Striper::Slice> Striper::take(NicPair pair, const SliceLimits& limits) {
  const std::scoped_lock lock(mutex_);
  ++rotation_;
  for (std::size_t index = 0; index < flows_.size() && !closed_; ++index) {
    Flow& flow = flows_[(rotation_ + index) % flows_.size()];
    if (!is_nearest(flow, pair)) continue;
    for (int tries = 0; tries < 2; ++tries) {
      if (std::optional<Slice> slice = take_from(flow.queues[++flow.rotation % 2], limits)) return slice;
    }
  }
  return {};
}

std::optional<Striper::Slice> Striper::take_from(Queue& queue, const SliceLimits& limits) {
  while (!queue.empty() && (!queue.front()->keys.empty() || limits.bounced_bytes > 0)) {
    const std::shared_ptr<Job> job = queue.front();
    Slice slice = make_slice(job, limits);
    if (slice.scope) job->window.emplace_back(job->taken_bytes = slice.end, false);
    job->queued = slice.scope && job->taken_bytes < job->sub_transfer->nbytes() && job->window.size() < kWindow;
    slice.scope ? queue.charge_front(slice.nbytes, !job->queued) : queue.pop_front();
    if (!slice.scope) job->taken_bytes = -1ULL;
    drop_if_ended(*job);
    if (slice.scope || slice.failure) return slice;
  }
  return {};
}

Striper::Slice Striper::make_slice(const std::shared_ptr<Job>& job, const SliceLimits& limits) {
  const SubTransfer& sub_transfer = *job->sub_transfer;
  Slice slice{job};
  try {
    const std::uint64_t max_length =
        sub_transfer.local.fit(job->taken_bytes, job->keys.empty() ? limits.bounced_bytes : limits.bytes, limits.runs);
    const std::uint64_t length = sub_transfer.uniform_length(
        job->taken_bytes, sub_transfer.remote.fit(job->taken_bytes, max_length, limits.runs));
    auto scope = std::make_unique<CopyScope>(sub_transfer, job->taken_bytes, length, limits.runs);
    if (!*scope) return slice;
    scope->shorten(scope->remote().fit(0, length, limits.runs));
    slice.nbytes = scope->nbytes();
    slice.end = job->taken_bytes + slice.nbytes;
    slice.scope = std::move(scope);
  } catch (const std::exception& error) {
    slice.failure = as_error(error);
  }
  return slice;
}

// An abandoned job stays listed while one of its slices is in flight, because a fence is needed if that rail fails.
void Striper::drop_if_ended(Job& job) {
  if (job.window.empty() && !job.queued) jobs_.erase(job.list_entry);
}

bool Striper::finish(const Slice& slice, Instant now) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return false;
  last_progress_.store(now, std::memory_order_relaxed);
  if (slice.nbytes > 4096) moved_bulk_.store(true, std::memory_order_relaxed);
  Job& job = *slice.job;
  std::ranges::lower_bound(job.window, std::pair(slice.end, false))->second = true;
  const auto unfinished = std::ranges::find(job.window, false, &decltype(job.window)::value_type::second);
  if (unfinished == job.window.begin()) return false;
  job.finished_bytes = std::prev(unfinished)->first;
  job.window.erase(job.window.begin(), unfinished);

  if (!job.queued && job.taken_bytes < job.sub_transfer->nbytes()) {
    job.queued = true;
    queue_of(job).push_front(job.sub_transfer->nbytes(), slice.job);
    wake_for(*job.flow);
  }
  drop_if_ended(job);
  return job.finished_bytes == job.sub_transfer->nbytes();
}

void Striper::drop_ended() {
  const std::scoped_lock lock(mutex_);
  for (Flow& flow : flows_) {
    for (auto& queue : flow.queues) {
      queue.erase_if([this](const std::shared_ptr<Job>& job) {
        if (!job->sub_transfer->guard->closed()) return false;
        job->queued = false;
        job->taken_bytes = -1ULL;
        drop_if_ended(*job);
        return true;
      });
    }
  }
}

std::vector<std::shared_ptr<Striper::Job>> Striper::take_unroutable(std::span<const NicPair> pairs) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Job>> unroutable;
  for (Flow& flow : flows_) {
    if (std::ranges::any_of(pairs, [&](NicPair pair) { return flow.affinity.allows(pair); })) continue;
    for (Queue& queue : flow.queues) {
      queue.erase_if([&](const std::shared_ptr<Job>& job) {
        if (!job->window.empty()) return false;
        unroutable.push_back(job);
        jobs_.erase(job->list_entry);
        return true;
      });
    }
  }
  return unroutable;
}

std::list<std::shared_ptr<Striper::Job>> Striper::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  flows_.clear();
  rails_.clear();
  return std::exchange(jobs_, {});
}

}  // namespace crossdock
