#include "engine/rdma/rail.h"

#include <sched.h>
#include <sys/epoll.h>

#include "engine/os/copy.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/rdma/rail_link.h"

namespace crossdock {
namespace {

constexpr unsigned kDepth = 256;
// A small transfer of a bare tensor is copied through the rail's bounce buffers, which costs less than registering it.
constexpr std::uint32_t kBounceBytes = 8 << 10;
constexpr std::uint64_t kBounceBuffers = 8;
// The scratch memory holds the bounce buffers, and then one page into which the flushes read.
constexpr std::uint64_t kFlushOffset = kBounceBuffers * kBounceBytes;
constexpr std::uint64_t kScratchBytes = kFlushOffset + 4096;
// A rail stops posting after this long, and polls. Completions that wait to be polled look to the pacer like delay in
// the network.
constexpr Duration kMaxPostingTime = 20us;
// How long a cancelled transfer waits for a NIC that acknowledges nothing.
constexpr Duration kCancelledTimeout = 500ms;
constexpr Duration kCancelPoll = 50ms;

Layout layout_of(const Sge& sge) { return Layout(Pattern::run(sge.address, sge.length)); }

}  // namespace

Rail::Rail(RailLink& link, PeerState& peer, NicSet& nics, NicPair pair, const RailTimeouts& timeouts,
           std::shared_ptr<Striper> striper, std::shared_ptr<void> unfinished_jobs)
    : Task(peer.context().workers),
      link_(link),
      peer_(peer.shared_from_this()),
      context_(peer.context()),
      nics_(nics),
      timeouts_(timeouts),
      striper_(std::move(striper)),
      unfinished_jobs_(std::move(unfinished_jobs)),
      pacer_(nics_.port(pair.ours).bytes_per_second) {
  load_->pair = pair;
}

void Rail::connect(std::string address) {
  their_address_ = std::move(address);
  wake();
}

void Rail::stop() {
  stopping_ = true;
  wake();
}

os::Next Rail::step() {
  std::optional<Error> failure;
  try {
    if (!stopping_) return progress();
  } catch (const std::exception& error) {
    // If this side can't even make its queue pairs, waiting won't help.
    failure.emplace(stage_ == Stage::opening ? Fault::no_route : Fault::failed, error.what());
  }
  end(failure);
  return os::Next::finished();
}

void Rail::end(const std::optional<Error>& failure) {
  report_completions();
  if (failure) {
    // Report the failure before releasing the slices in flight. Releasing them lets a revoke proceed, and the revoke
    // must see that a fence is pending.
    const std::scoped_lock lock(peer_->mutex());
    striper_->remove_rail(*load_);
    link_.rail_failed(*this, *failure, stage_ == Stage::up);
  }
  os::BlockingTask::start(context_.connect_pool,
                          [self = std::static_pointer_cast<Rail>(shared_from_this())] { self->release(); });
}

// Runs on the connect pool. The slices in flight keep their memory from being reused, so they are dropped only after
// the queue pairs.
void Rail::release() {
  resources_.reset();
  next_.reset();
  queues_.clear();
  flushing_.clear();
  const std::scoped_lock lock(peer_->mutex());
  unfinished_jobs_.reset();
}

os::Next Rail::progress() {
  if (stage_ == Stage::opening && !open()) return {};
  if (stage_ == Stage::connecting && !connect_and_probe()) return {};

  const bool polled = poll_completions();
  if (stage_ == Stage::probing && inflight_count_ == 0) {
    stage_ = Stage::up;
    load_->task = weak_from_this();
    const std::scoped_lock lock(peer_->mutex());
    striper_->add_rail(load_);
    link_.rail_came_up(*this);
  }
  const bool posted = stage_ == Stage::up && post_slices();
  load_->backlog.store(inflight_bytes_, std::memory_order_relaxed);
  report_completions();
  if (inflight_count_ == 0) return posted ? os::Next::again() : wait_for_work();
  return polled || posted ? os::Next::again() : wait_for_completions();
}

// The time of the next check stays the same across transfers, so that they don't each set a timer.
os::Next Rail::wait_for_work() {
  const Instant now = Clock::now();
  if (now < idle_check_) return os::Next::at(idle_check_);
  if (now - last_event_ < timeouts_.idle) return os::Next::at(idle_check_ = last_event_ + timeouts_.idle);
  // No job is added while the peer's lock is held.
  const std::scoped_lock lock(peer_->mutex());
  if (striper_->remove_if_unneeded(*load_)) link_.rail_went_idle(*this, their_address_.value());
  return os::Next::at(idle_check_ = now + timeouts_.idle);
}

os::Next Rail::wait_for_completions() {
  const Duration quiet = Clock::now() - last_event_;
  if (quiet < limits_.spin) {
    sched_yield();
    return os::Next::again();
  }
  if (!std::exchange(armed_, true)) {
    event_fd_ = resources_->queue_pairs->arm();
    if (!flushing_.empty()) resources_->loopback->arm();
    return os::Next::again();
  }
  // A NIC reports a dead link by itself, but not a link that flow control has paused.
  const Duration shortest = std::min(kCancelledTimeout, timeouts_.trial);
  if (quiet > shortest) {
    std::unique_lock lock(peer_->mutex());
    Duration timeout = link_.stall_timeout(stage_ == Stage::up);
    lock.unlock();
    if (carries_cancelled()) timeout = shortest;
    if (quiet > timeout) {
      // Poll once more, because this process may have been stopped since the last poll.
      if (poll_completions()) return os::Next::again();
      throw Error(Fault::failed, fmt::format("nothing was acknowledged for {}", in_seconds(timeout)));
    }
  }
  armed_ = false;
  return {.fd = event_fd_,
          .events = event_fd_ >= 0 ? EPOLLIN : 0U,
          .until = last_event_ + std::max(shortest, quiet + kCancelPoll)};
}

bool Rail::carries_cancelled() const {
  const auto is_cancelled = [](const InflightSlice& inflight) {
    return inflight.slice.job && inflight.slice.job->sub_transfer->guard->closed();
  };
  return (next_ && is_cancelled(*next_)) || std::ranges::any_of(flushing_, is_cancelled) ||
         std::ranges::any_of(queues_,
                             [&](const Queue& queue) { return std::ranges::any_of(queue.slices, is_cancelled); });
}

bool Rail::open() {
  if (!opening_) {
    // This isn't left to the blocking pool, which may be waiting for a GPU whose kernel waits for this rail's bytes.
    const auto make = [&nics = nics_, index = pair().ours, resources = resources_, rail = weak_from_this(),
                       count = static_cast<unsigned>(context_.settings.rdma_queue_pairs), retry = timeouts_.retry] {
      Nic& nic = *nics.port(index).nic;
      const os::Mapping& scratch = resources->scratch.emplace(kScratchBytes);
      scratch.exclude_from_fork();
      resources->scratch_region = nic.register_memory({os::address_of(scratch.data()), kScratchBytes});
      const auto on_event = [rail] {
        if (const std::shared_ptr<os::Task> task = rail.lock()) task->run_here();
      };
      QueueOptions options{.count = count,
                           .depth = kDepth,
                           .channel = nics.ports().completion_channel(index),
                           .on_event = on_event,
                           .retry_timeout = retry};
      resources->queue_pairs = nic.create_queue_pairs(options);
      if (!nic.has_data_direct()) return;
      resources->sink_region = nic.register_memory({os::address_of(scratch.data()) + kFlushOffset, 1, true});
      options.count = 1;
      resources->loopback = nic.create_queue_pairs(options);
      resources->loopback->connect(resources->loopback->address());
    };
    opening_ = os::BlockingTask::start(context_.connect_pool, make, weak_from_this());
  }
  if (!opening_->done()) return false;
  scratch_ = {os::address_of(resources_->scratch.value().data()), kScratchBytes, resources_->scratch_region->local_key};
  for (std::uint64_t index = 0; index < kBounceBuffers; ++index)
    free_bounce_buffers_.push_back(scratch_.address + index * kBounceBytes);
  queues_ = std::vector<Queue>(context_.settings.rdma_queue_pairs);
  limits_ = resources_->queue_pairs->limits();
  chain_.emplace(pair(), limits_);
  stage_ = Stage::connecting;
  const std::scoped_lock lock(peer_->mutex());
  link_.rail_opened(*this, resources_->queue_pairs->address());
  return true;
}

bool Rail::connect_and_probe() {
  std::unique_lock lock(peer_->mutex());
  const std::optional<std::string> address = their_address_;
  lock.unlock();
  if (!address) return false;
  if (!connecting_) {
    connecting_ = os::BlockingTask::start(
        context_.connect_pool, [resources = resources_, address] { resources->queue_pairs->connect(*address); },
        weak_from_this());
  }
  if (!connecting_->done()) return false;
  const WorkRequest empty;
  for (Queue& queue : queues_) post_chain(queue, {}, {&empty, 1}, {});
  stage_ = Stage::probing;
  return true;
}

void Rail::post_chain(Queue& queue, InflightSlice inflight, std::span<const WorkRequest> requests,
                      std::span<const Sge> sges) {
  inflight.requests = requests.size();
  if (inflight.slice.scope) inflight_bytes_ += inflight.slice.scope->nbytes();
  queue.requests += requests.size();
  // The slice is listed before it is posted. If `post` throws after taking part of the chain, the memory is still in
  // use.
  queue.slices.push_back(std::move(inflight));
  resources_->queue_pairs->post(static_cast<unsigned>(&queue - queues_.data()), requests, sges, {});
  last_posted_ = queue.slices.back().posted = Clock::now();
  if (inflight_count_++ == 0) last_event_ = last_posted_;
}

bool Rail::poll_completions() {
  if (inflight_count_ == 0) return false;
  std::array<Completion, 32> completions;
  const bool flushed = poll_flushes();
  // Each completion may need a place on the loopback queue pair.
  const std::size_t room =
      resources_->loopback ? resources_->loopback->limits().depth - flushing_.size() : completions.size();
  const std::size_t count =
      resources_->queue_pairs->poll(std::span(completions).first(std::min(room, completions.size())));
  if (count == 0 && !flushed) return false;
  last_event_ = Clock::now();
  armed_ = false;  // The completion has used up the event that was asked for.
  for (const Completion& completion : std::span(completions).first(count)) {
    if (completion.kind != Completion::Kind::done) throw Error(Fault::failed, completion.reason);
    Queue& queue = queues_.at(completion.queue);
    InflightSlice inflight = std::move(queue.slices.at(0));
    queue.slices.pop_front();
    queue.requests -= inflight.requests;
    inflight.flush.length > 0 ? post_flush(std::move(inflight)) : complete_slice(std::move(inflight), last_event_);
  }
  return true;
}

// The flush is a write of one byte, which the NIC must first read through the path that the slice's bytes took.
void Rail::post_flush(InflightSlice inflight) {
  const WorkRequest write{scratch_.address + kFlushOffset, resources_->sink_region->remote_key, 1};
  resources_->loopback->post(0, {&write, 1}, {&flushing_.emplace_back(std::move(inflight)).flush, 1}, {});
}

bool Rail::poll_flushes() {
  if (flushing_.empty()) return false;
  std::array<Completion, 32> completions;
  const std::size_t count = resources_->loopback->poll(completions);
  for (const Completion& completion : std::span(completions).first(count)) {
    if (completion.kind != Completion::Kind::done) throw Error(Fault::failed, completion.reason);
    InflightSlice inflight = std::move(flushing_.at(0));
    flushing_.pop_front();
    complete_slice(std::move(inflight), Clock::now());
  }
  return count > 0;
}

Sge Rail::flush_for(const Striper::Slice& slice) const {
  if (slice.job->keys.empty()) return {};
  for (const Pattern& pattern : slice.scope->local().patterns()) {
    const Keys& keys = *slice.job->keys[pattern.tag];
    const std::uint64_t address = pattern.address(pattern.count - 1);
    if (keys.needs_flush(pair().ours)) return {address, 1, keys.find(address, pair().ours).key};
  }
  return {};
}

void Rail::complete_slice(InflightSlice inflight, Instant now) {
  --inflight_count_;
  const CopyScope* scope = inflight.slice.scope.get();
  const std::uint64_t bytes = scope ? scope->nbytes() : 0;
  pacer_.on_completion(bytes, inflight.posted, now, 2 * inflight_bytes_ >= pacer_.window());
  if (!scope) return;
  inflight_bytes_ -= bytes;
  const std::shared_ptr<const SubTransfer>& sub_transfer = inflight.slice.job->sub_transfer;
  nics_.add_traffic(pair().ours, sub_transfer->action, bytes);
  if (inflight.bounce.length > 0) {
    if (sub_transfer->action == Action::read) os::copy(layout_of(inflight.bounce), scope->local());
    free_bounce_buffers_.push_back(inflight.bounce.address);
  }
  if (sub_transfer->action == Action::read && sub_transfer->place.on_gpu()) {
    try {
      gpu().flush_nic_writes(sub_transfer->place.device);
    } catch (const std::exception& error) {
      report_failed(*sub_transfer, error);
    }
  }
  inflight.slice.scope.reset();
  if (striper_->finish(inflight.slice, now)) completed_.push_back(sub_transfer);
}

void Rail::report_completions() {
  if (completed_.empty()) return;
  const std::scoped_lock lock(peer_->mutex());
  for (const auto& sub_transfer : completed_) sub_transfer->host->completed(*sub_transfer, sub_transfer->nbytes(), 0);
  completed_.clear();
}

bool Rail::post_slices() {
  bool posted = false;
  for (const Instant until = Clock::now() + kMaxPostingTime; last_posted_ < until && (next_ || prepare_next());) {
    Queue& queue = *std::ranges::min_element(queues_, {}, &Queue::requests);
    if (queue.requests + chain_->requests().size() > limits_.depth) {
      if (queue.requests > 0) break;
      throw Error(Fault::failed, "a slice needs more work requests than a queue pair holds");
    }
    post_chain(queue, *std::exchange(next_, std::nullopt), chain_->requests(), chain_->sges());
    posted = true;
  }
  return posted;
}

bool Rail::prepare_next() {
  const bool paced = limits_.window_bytes == 0;
  if (inflight_bytes_ >= (paced ? pacer_.window() : limits_.window_bytes)) return false;
  const std::uint64_t bytes =
      std::min({paced ? pacer_.slice_bytes() : Pacer::kMaxSliceBytes, limits_.request_bytes, kMinPieceBytes});
  const Striper::SliceLimits limits{bytes,
                                    free_bounce_buffers_.empty() ? 0 : std::min<std::uint64_t>(bytes, kBounceBytes),
                                    Chain::runs_that_fit(limits_.depth)};
  std::optional<Striper::Slice> slice = striper_->take(pair(), limits);
  for (; slice && slice->failure; slice = striper_->take(pair(), limits))
    report_failed(*slice->job->sub_transfer, *slice->failure);
  if (!slice) return false;

  InflightSlice& inflight = next_.emplace(std::move(*slice));
  const CopyScope& scope = *inflight.slice.scope;
  const bool writes = inflight.slice.job->sub_transfer->action == Action::write;
  if (inflight.slice.job->keys.empty()) {
    inflight.bounce = {free_bounce_buffers_.back(), static_cast<std::uint32_t>(scope.nbytes()), scratch_.key};
    free_bounce_buffers_.pop_back();
    if (writes) os::copy(scope.local(), layout_of(inflight.bounce));
  }
  chain_->build(inflight.slice, inflight.bounce.length > 0 ? &inflight.bounce : nullptr);
  if (writes && !limits_.writes_complete_when_visible)
    chain_->add_flush({scratch_.address + kFlushOffset, 1, scratch_.key});
  if (!writes && resources_->loopback) inflight.flush = flush_for(inflight.slice);
  return true;
}

}  // namespace crossdock
