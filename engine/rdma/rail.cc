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
constexpr std::uint32_t kBounceBytes = 8 << 10;
constexpr std::uint64_t kBounces = 8;
// The page after the bounce buffers takes what flushes read.
constexpr std::uint64_t kScratchBytes = kBounces * kBounceBytes + 4096;
// Completions that wait to be collected look like delay in the network.
constexpr Duration kLongestFeed = 20us;
// A slice of the largest size takes about this long on the slowest NICs in use.
constexpr Duration kSpin = 100us;
// How long a cancelled transfer waits for a NIC that acknowledges nothing. A dead link takes as long to show.
constexpr Duration kPatienceForCancelled = 500ms;
constexpr Duration kCancelPoll = 50ms;

Layout layout_of(const Sge& segment) { return Layout(Pattern::run(segment.address, segment.length)); }

}  // namespace

Rail::Rail(RailLink& link, PeerState& peer, NicSet& nics, NicPair pair, std::shared_ptr<Striper> striper,
           std::shared_ptr<void> parting)
    : Task(peer.context().workers),
      link_(link),
      peer_(peer.shared_from_this()),
      context_(peer.context()),
      nics_(nics),
      striper_(std::move(striper)),
      parting_(std::move(parting)),
      pacer_(nics_.port(pair.ours).bytes_per_second) {
  seat_->pair = pair;
}

void Rail::join(std::string card) {
  their_card_ = std::move(card);
  wake();
}

void Rail::stop() {
  stopping_ = true;
  wake();
}

os::Next Rail::step() {
  std::optional<Error> why;
  try {
    if (!stopping_) return turn();
  } catch (const std::exception& error) {
    // What this side can't set up is not a matter of waiting.
    why.emplace(stage_ == Stage::opening ? Fault::no_route : Fault::failed, error.what());
  }
  end(why);
  return os::Next::finished();
}

void Rail::end(const std::optional<Error>& why) {
  report_landed();
  if (why) {
    // First, so that a fence is owed before the flights let go of their tickets.
    const std::scoped_lock lock(peer_->mutex());
    striper_->unseat(*seat_);
    link_.rail_failed(*this, *why, stage_ == Stage::up);
  }
  os::BlockingTask::start(context_.connect_pool,
                          [self = std::static_pointer_cast<Rail>(shared_from_this())] { self->release(); });
}

void Rail::release() {
  resources_.reset();
  next_.reset();
  queues_.clear();
  const std::scoped_lock lock(peer_->mutex());
  parting_.reset();
}

os::Next Rail::turn() {
  if (stage_ == Stage::opening && !open()) return {};
  if (stage_ == Stage::calling && !prove()) return {};

  const bool collected = collect();
  if (stage_ == Stage::proving && flights_ == 0) {
    stage_ = Stage::up;
    seat_->task = weak_from_this();
    const std::scoped_lock lock(peer_->mutex());
    striper_->seat(seat_);
    link_.rail_came_up(*this);
  }
  const bool fed = stage_ == Stage::up && feed();
  seat_->backlog.store(bytes_out_, std::memory_order_relaxed);
  report_landed();
  if (flights_ == 0) return fed ? os::Next::again() : os::Next{};
  if (collected || fed) return os::Next::again();

  const Duration quiet = Clock::now() - last_event_;
  if (quiet < kSpin) {
    sched_yield();
    return os::Next::again();
  }
  if (!std::exchange(armed_, true)) {
    events_ = resources_->wire->arm();
    return os::Next::again();
  }
  // A NIC gives up on a dead link by itself, but not on one that is paused.
  const Duration timeout = std::clamp<Duration>(context_.settings.timeout / 4, 1s, 2500ms);
  if (quiet > timeout || (quiet > kPatienceForCancelled && carries_cancelled())) {
    if (collect()) return os::Next::again();  // this process may have been stopped since it last looked
    throw Error(Fault::failed, fmt::format("nothing was acknowledged for {}",
                                           in_seconds(quiet > timeout ? timeout : kPatienceForCancelled)));
  }
  armed_ = false;
  return {
      .fd = events_, .events = EPOLLIN, .until = last_event_ + std::max(kPatienceForCancelled, quiet + kCancelPoll)};
}

bool Rail::carries_cancelled() const {
  const auto is_cancelled = [](const InflightSlice& flight) {
    return flight.slice.job && flight.slice.job->sub_transfer->guard->closed();
  };
  return (next_ && is_cancelled(*next_)) || std::ranges::any_of(queues_, [&](const Queue& queue) {
           return std::ranges::any_of(queue.flights, is_cancelled);
         });
}

bool Rail::open() {
  if (!opening_) {
    const std::shared_ptr<Nic>& nic = nics_.port(pair().ours).nic;
    const auto register_scratch = [nic, made = resources_] {
      os::Mapping& scratch = made->scratch.emplace(kScratchBytes);
      scratch.hide_from_children();
      made->scratch_key = nic->pin({os::address_of(scratch.data()), kScratchBytes});
    };
    const QueueShape shape{.count = static_cast<unsigned>(context_.settings.rdma_queue_pairs), .depth = kDepth};
    registering_ = os::BlockingTask::start(context_.blocking_pool, register_scratch, weak_from_this());
    opening_ = os::BlockingTask::start(
        context_.connect_pool, [nic, shape, made = resources_] { made->wire = nic->open(shape); }, weak_from_this());
  }
  if (!registering_->done() || !opening_->done()) return false;
  scratch_ = {os::address_of(resources_->scratch.value().data()), kScratchBytes, resources_->scratch_key->local};
  for (std::uint64_t index = 0; index < kBounces; ++index)
    free_bounces_.push_back(scratch_.address + index * kBounceBytes);
  queues_ = std::vector<Queue>(context_.settings.rdma_queue_pairs);
  limits_ = resources_->wire->limits();
  chain_.emplace(pair(), limits_);
  stage_ = Stage::calling;
  const std::scoped_lock lock(peer_->mutex());
  link_.rail_opened(*this, resources_->wire->card());
  return true;
}

bool Rail::prove() {
  std::unique_lock lock(peer_->mutex());
  const std::optional<std::string> card = their_card_;
  lock.unlock();
  if (!card) return false;
  if (!joining_) {
    joining_ = os::BlockingTask::start(
        context_.connect_pool, [made = resources_, card] { made->wire->join(*card); }, weak_from_this());
  }
  if (!joining_->done()) return false;
  const WorkRequest empty;
  for (Queue& queue : queues_) launch(queue, {}, {&empty, 1}, {});
  stage_ = Stage::proving;
  return true;
}

void Rail::launch(Queue& queue, InflightSlice flight, std::span<const WorkRequest> works,
                  std::span<const Sge> segments) {
  flight.works = works.size();
  if (flight.slice.scope) bytes_out_ += flight.slice.scope->nbytes();
  queue.works += works.size();
  // Listed first: if only part of the chain is taken, the memory is still in use.
  queue.flights.push_back(std::move(flight));
  resources_->wire->post(static_cast<unsigned>(&queue - queues_.data()), works, segments, {});
  last_posted_ = queue.flights.back().posted = Clock::now();
  if (flights_++ == 0) last_event_ = last_posted_;
}

bool Rail::collect() {
  if (flights_ == 0) return false;
  std::array<Completion, 32> completions;
  const std::size_t count = resources_->wire->poll(completions);
  if (count == 0) return false;
  last_event_ = Clock::now();
  for (const Completion& completion : std::span(completions).first(count)) {
    if (completion.kind != Completion::Kind::done) throw Error(Fault::failed, completion.why);
    Queue& queue = queues_.at(completion.queue);
    InflightSlice flight = std::move(queue.flights.at(0));
    queue.flights.pop_front();
    queue.works -= flight.works;
    --flights_;
    land(std::move(flight), last_event_);
  }
  return true;
}

void Rail::land(InflightSlice flight, Instant now) {
  const CopyScope* scope = flight.slice.scope.get();
  const std::uint64_t bytes = scope ? scope->nbytes() : 0;
  pacer_.on_completion(bytes, flight.posted, now, 2 * bytes_out_ >= pacer_.window());
  if (!scope) return;
  bytes_out_ -= bytes;
  const std::shared_ptr<const SubTransfer>& sub_transfer = flight.slice.job->sub_transfer;
  nics_.add_traffic(pair().ours, sub_transfer->action, bytes);
  if (flight.bounce.length > 0) {
    if (sub_transfer->action == Action::read) os::copy(layout_of(flight.bounce), scope->local());
    free_bounces_.push_back(flight.bounce.address);
  }
  if (sub_transfer->action == Action::read && sub_transfer->place.on_gpu()) {
    try {
      gpu().flush_nic_writes(sub_transfer->place.device);
    } catch (const std::exception& error) {
      report_failed(*sub_transfer, error);
    }
  }
  flight.slice.scope.reset();
  if (striper_->finish(flight.slice, now)) landed_.push_back(sub_transfer);
}

void Rail::report_landed() {
  if (landed_.empty()) return;
  const std::scoped_lock lock(peer_->mutex());
  for (const auto& sub_transfer : landed_) sub_transfer->host->completed(*sub_transfer, sub_transfer->nbytes(), 0);
  landed_.clear();
}

bool Rail::feed() {
  bool fed = false;
  for (const Instant until = Clock::now() + kLongestFeed; last_posted_ < until && (next_ || prepare_next());) {
    Queue& queue = *std::ranges::min_element(queues_, {}, &Queue::works);
    if (queue.works + chain_->works().size() > limits_.depth) {
      if (queue.works > 0) break;
      throw Error(Fault::failed, "a slice needs more works than a queue holds");
    }
    launch(queue, *std::exchange(next_, std::nullopt), chain_->works(), chain_->segments());
    fed = true;
  }
  return fed;
}

bool Rail::prepare_next() {
  if (bytes_out_ >= pacer_.window()) return false;
  const std::uint64_t bytes = std::min({pacer_.slice_bytes(), limits_.work_bytes, kLeastPiece});
  const Striper::SliceLimits limits{bytes, free_bounces_.empty() ? 0 : std::min<std::uint64_t>(bytes, kBounceBytes),
                                    Chain::runs_that_fit(limits_.depth)};
  std::optional<Striper::Slice> slice = striper_->take(pair(), limits);
  for (; slice && slice->failure; slice = striper_->take(pair(), limits))
    report_failed(*slice->job->sub_transfer, *slice->failure);
  if (!slice) return false;

  InflightSlice& flight = next_.emplace(std::move(*slice));
  const CopyScope& scope = *flight.slice.scope;
  const bool writes = flight.slice.job->sub_transfer->action == Action::write;
  if (flight.slice.job->keys.empty()) {
    flight.bounce = {free_bounces_.back(), static_cast<std::uint32_t>(scope.nbytes()), scratch_.key};
    free_bounces_.pop_back();
    if (writes) os::copy(scope.local(), layout_of(flight.bounce));
  }
  chain_->build(flight.slice, flight.bounce.length > 0 ? &flight.bounce : nullptr);
  if (writes) chain_->add_flush({scratch_.address + kBounces * kBounceBytes, 1, scratch_.key});
  return true;
}

}  // namespace crossdock
