#include <atomic>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "crossdock/interrupt.h"
#include "engine/device/gpu.h"
#include "engine/ep/agreement.h"
#include "engine/ep/calls.h"
#include "engine/ep/experts.h"
#include "engine/ep/proxy.h"
#include "engine/ep/runner.h"
#include "engine/os/fd.h"
#include "engine/os/text.h"

namespace crossdock {

using namespace ep;

namespace {

// How long `close` waits for the peers: after Ctrl-C; and beside a rank that is known to be stuck.
constexpr Duration kHurriedClose = 200ms;
constexpr Duration kBriefClose = 1500ms;

Error error_of(const Failure& failure, const Shape& shape, const std::string& trouble) {
  using Cause = Failure::Cause;
  const std::string who = fmt::format("rank {}", failure.culprit);
  const std::string sequel = ". The group has stopped: close it, or call rejoin() on every rank";
  switch (failure.cause) {
    case Cause::silent:
      return {Fault::timeout,
              fmt::format("{} kept rank {} waiting for {}; it may be stopped, cut off, or not making the same calls{}",
                          who, failure.witness, in_seconds(Duration(shape.timeout_ns)), sequel)};
    case Cause::late:
      return {Fault::timeout, fmt::format("{} kept rank {} waiting for as long as the process group's timeout; it "
                                          "answers heartbeats, so it is late, or not making the same calls{}",
                                          who, failure.witness, sequel)};
    case Cause::gone:
      return {Fault::peer_lost, fmt::format("{} has died, or has left the group{}{}", who,
                                            trouble.empty() ? "" : fmt::format(" ({})", trouble), sequel)};
    case Cause::bad_expert:
      return {Fault::failed, fmt::format("{} gave an expert id outside -1 to {}{}", who, shape.experts - 1, sequel)};
    case Cause::too_many_rows:
      return {
          Fault::failed,
          fmt::format("{} got more rows than it has room for, as when num_worst_tokens is too small{}", who, sequel)};
    case Cause::overlapped:
      return {Fault::failed, fmt::format("{} replayed a graph while a call was in flight{}", who, sequel)};
    case Cause::abandoned:
      return {Fault::failed,
              fmt::format("{} abandoned a call: it was interrupted, or never waited for{}", who, sequel)};
    case Cause::masked:
      return {Fault::timeout,
              fmt::format("{} was too slow, and rank {} has masked it{}", who, failure.witness, sequel)};
    default:
      return {
          Fault::failed,
          fmt::format("{} and rank {} made different calls, gave different shapes, or combined different dispatches; "
                      "for a backward pass, all ranks must require the same gradients and checkpoint the same calls{}",
                      who, failure.witness, sequel)};
  }
}

unsigned sms_for(const ExpertOptions& options, int sharers) {
  if (!options.place.on_gpu()) return 0;
  const int share = std::max(gpu().devices()[static_cast<std::size_t>(options.place.device)].sms / sharers, 1);
  return static_cast<unsigned>(std::min<std::int64_t>(share, options.max_sms.value_or(share)));
}

}  // namespace

struct ExpertGroup::Parts {
  struct Lane {
    Call call{};
    bool met = false;
    Memory offered;
  };
  /// Memory of an earlier membership, which a masked rank may still have mapped.
  struct Retired {
    bool fenced() const {
      return std::ranges::all_of(revocations, [](const Transfer& one) { return one.done() && !one.error(); });
    }

    std::vector<std::string> tickets;
    std::vector<Transfer> revocations;
    std::vector<Region> regions;
    Duration close_timeout{};
  };

  Parts() = default;
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  ~Parts();

  void join(const AllGather& all_gather);
  void leave();
  void revoke(Retired& old);
  bool has_stuck_rank() const;
  /// For any wait that holds the lock.
  void poll();
  /// Runs something in which signal handlers may run.
  void run_handlers(const Poll& action);
  /// Throws if a close is waiting for this call to end.
  void heed_close();
  /// For the waits of a call.
  void poll_in_call();
  void interrupt();
  void check() const;
  const Geometry& geometry() const {
    if (!membership) throw std::invalid_argument("the group is closed");
    return *membership->geometry;
  }
  const Shape& shape() const { return geometry().shape(); }
  /// After `patience`, it ends the call of the thread that has the lock.
  std::unique_lock<std::recursive_mutex> lock(Duration patience = Duration::max());
  void refuse_nested_call() const {
    if (polling) throw std::invalid_argument("a signal handler can't call a group that the program is waiting in");
  }
  Lane& open_lane(const Call& call);
  Lane& pending(int lane, bool combines);

  ExpertOptions options;
  const os::ForkGuard birth;
  /// Recursive, since an InterruptScope runs signal handlers, which may ask for stats, or close the group.
  std::recursive_mutex mutex;
  bool polling = false;
  bool hurried = false;  ///< A wait has been interrupted.
  bool closed = false;
  std::atomic<bool> ends_calls = false;  ///< A close can't begin until the waiting call has ended.
  // Destroyed in reverse.
  std::optional<Endpoint> endpoint;
  std::vector<Retired> retired;
  std::unique_ptr<Runner> runner;
  std::vector<int> nodes;  ///< Those that the runner's graphs were captured for.
  std::unique_ptr<Membership> membership;
  Desk* desk = nullptr;
  char* arena = nullptr;
  std::unique_ptr<Proxy> proxy;
  std::array<std::optional<Lane>, kLanes> lanes;
  std::size_t next_lane = 0;
};

ExpertGroup::Parts::~Parts() {
  if (proxy && !hurried) proxy->finish([] {});
  proxy.reset();
  membership.reset();
  if (endpoint) endpoint->close_regardless(hurried || closed ? kHurriedClose : endpoint->timeout());
}

std::unique_lock<std::recursive_mutex> ExpertGroup::Parts::lock(Duration patience) {
  if (birth.inherited()) throw Error(Fault::failed, "this group belongs to the parent process");
  std::unique_lock guard(mutex, std::try_to_lock);
  if (guard) return guard;
  // Another thread's call may wait for a late rank for many minutes.
  const Poll heed = InterruptScope::check;
  for (Poller poller(heed); !guard.try_lock();) {
    const Duration waited = poller.tick();
    if (waited >= patience) ends_calls = true;
    std::this_thread::sleep_for(poll_interval(waited));
  }
  return guard;
}

void ExpertGroup::Parts::poll() { run_handlers(InterruptScope::check); }

void ExpertGroup::Parts::run_handlers(const Poll& action) {
  polling = true;
  try {
    action();
  } catch (...) {
    polling = false;
    hurried = true;
    throw;
  }
  polling = false;
}

void ExpertGroup::Parts::heed_close() {
  if (!ends_calls && !closed) return;
  hurried = true;
  throw Error(Fault::cancelled, "the group was closed while this call was waiting");
}

void ExpertGroup::Parts::poll_in_call() {
  try {
    poll();
    heed_close();
  } catch (...) {
    interrupt();
    throw;
  }
}

void ExpertGroup::Parts::interrupt() {
  hurried = true;
  if (!membership) return;
  // A kernel that waits reads this alarm; one that is launched now would only queue behind it.
  Word none = 0;
  std::atomic_ref(desk->alarm)
      .compare_exchange_strong(none, Failure{Failure::Cause::abandoned, options.rank, options.rank}.word());
  if (!options.place.on_gpu()) runner->run({.shape = shape(), .state = runner->state()}, Stage::abandon, nullptr);
}

void ExpertGroup::Parts::join(const AllGather& gather) {
  hurried = false;
  // An exchange would tell the other ranks of it, and wait for them to listen.
  std::exception_ptr interruption;
  const Poll poll_in_set_up = [&] {
    try {
      poll();
      heed_close();
    } catch (...) {
      interruption = std::current_exception();
      throw;
    }
  };
  const AllGather all_gather = [&](const std::string& ours) {
    if (interruption) std::rethrow_exception(interruption);
    heed_close();
    std::vector<std::string> all;
    run_handlers([&] { all = gather(ours); });
    heed_close();
    return all;
  };
  agree(options, all_gather);
  exchange(all_gather, options.rank, [&] {
    if (!endpoint) endpoint.emplace(options.endpoint);
    return "";
  });
  auto joined = std::make_unique<Membership>(*endpoint, options, all_gather, poll_in_set_up);
  exchange(all_gather, options.rank, [&] {
    if (!runner || nodes != joined->geometry->nodes()) {
      runner = std::make_unique<Runner>(*endpoint, options.place, sms_for(options, joined->ranks_on_this_gpu),
                                        [this] { poll_in_call(); });
    }
    nodes = joined->geometry->nodes();
    runner->reset(*joined->first_state());
    return "";
  });
  membership = std::move(joined);
  desk = &membership->own_desk();
  arena = static_cast<char*>(membership->arena->memory().data);
  proxy = std::make_unique<Proxy>(*endpoint, *membership);

  std::erase_if(retired, [](const Retired& old) {
    const bool fenced = old.fenced();
    if (fenced) std::ranges::for_each(old.regions, &Region::close);
    return fenced;
  });
}

bool ExpertGroup::Parts::has_stuck_rank() const {
  const Word failure = std::atomic_ref(desk->failure).load();
  const Failure::Cause cause = Failure::of(failure).cause;
  if (failure != 0 && (cause == Failure::Cause::silent || cause == Failure::Cause::late)) return true;
  return std::any_of(desk->masked, desk->masked + shape().ranks,
                     [](Word& masked) { return std::atomic_ref(masked).load() != 0; });
}

void ExpertGroup::Parts::leave() {
  if (!membership) return;
  lanes = {};
  std::exception_ptr interruption;
  try {
    if (!hurried) proxy->finish([this] { poll(); });
  } catch (...) {
    interruption = std::current_exception();
  }
  proxy.reset();
  Retired& old = retired.emplace_back();
  old.close_timeout = has_stuck_rank() ? std::min(kBriefClose, endpoint->timeout()) : endpoint->timeout();
  const std::unique_ptr<Membership> left = std::move(membership);
  runner->stop();
  for (const auto& region : {left->flags, left->desk, left->arena, left->relay}) {
    if (region) old.regions.push_back(*region);
  }
  old.tickets = left->tickets;
  revoke(old);
  if (interruption) std::rethrow_exception(interruption);
}

/// Again, for those whose revocations have timed out.
void ExpertGroup::Parts::revoke(Retired& old) {
  for (std::size_t index = 0; index < old.tickets.size(); ++index) {
    if (index == old.revocations.size()) {
      old.revocations.push_back(endpoint->revoke(old.tickets[index]));
    } else if (old.revocations[index].error()) {
      old.revocations[index] = endpoint->revoke(old.tickets[index]);
    }
  }
}

void ExpertGroup::Parts::check() const {
  const Shape& whole = shape();
  if (const Word word = std::atomic_ref(desk->failure).load()) {
    throw error_of(Failure::of(word), whole, proxy->trouble_with(Failure::of(word).culprit));
  }
}

ExpertGroup::Parts::Lane& ExpertGroup::Parts::open_lane(const Call& call) {
  refuse_nested_call();
  if (lanes[next_lane]) {
    throw std::invalid_argument(
        "a call can't start until the last but one has been waited for: at most two are in flight");
  }
  Lane& lane = lanes[next_lane].emplace();
  lane.call = call;
  lane.call.state = runner->state();
  lane.call.lane = static_cast<int>(next_lane);
  next_lane = (next_lane + 1) % kLanes;
  return lane;
}

ExpertGroup::Parts::Lane& ExpertGroup::Parts::pending(int lane, bool combines) {
  geometry();  // throws if it is closed
  refuse_nested_call();
  std::optional<Lane>& found = lanes.at(static_cast<std::size_t>(lane));
  if (!found || found->call.combines != combines) throw std::invalid_argument("that call is not in flight");
  return *found;
}

ExpertGroup::ExpertGroup(ExpertOptions options, const AllGather& all_gather) : parts_(std::make_unique<Parts>()) {
  parts_->options = std::move(options);
  if (!parts_->options.endpoint.name) parts_->options.endpoint.name = fmt::format("rank {}", parts_->options.rank);
  parts_->join(all_gather);
}

ExpertGroup::~ExpertGroup() {
  // A forked child has none of its threads to join.
  if (parts_->birth.inherited()) static_cast<void>(parts_.release());  // NOLINT(bugprone-unused-return-value)
}

int ExpertGroup::send_tokens(const Tokens& tokens, bool fused, void* stream) {
  const auto lock = parts_->lock();
  parts_->check();
  Parts::Lane& lane =
      parts_->open_lane(dispatch_call(parts_->geometry(), tokens, fused, !parts_->options.place.on_gpu()));
  Call& call = lane.call;
  if (!call.direct) {
    parts_->runner->run(call, Stage::send, stream);
    return call.lane;
  }
  if (parts_->options.place.on_gpu()) {
    // Only the caller knows when its streams are done with a part of the pool.
    lane.offered = tokens.room
                       ? Memory{tokens.room, static_cast<std::uint64_t>(tokens.room_bytes), parts_->options.place}
                       : Memory{.data = parts_->arena};
  } else {
    lane.offered = parts_->membership->pool->take_longest();
  }
  call.pool_offset = static_cast<char*>(lane.offered.data) - parts_->arena;
  call.pool_room = static_cast<std::int64_t>(lane.offered.nbytes);
  parts_->runner->run(call, Stage::count, stream);
  parts_->runner->await(stream, [&] { parts_->runner->run(call, Stage::send, stream); });
  return call.lane;
}

ExpertGroup::Rows ExpertGroup::await_tokens(int index, void* stream) {
  const auto lock = parts_->lock();
  Parts::Lane& lane = parts_->pending(index, false);
  Call& call = lane.call;
  if (!std::exchange(lane.met, true) && !call.fused) parts_->runner->run(call, Stage::meet, stream);
  if (!call.exact) return {call.rows};
  if (!call.direct) parts_->runner->await(stream);
  parts_->check();

  call.rows = static_cast<int>(std::atomic_ref(parts_->desk->rows[index]).load());
  Rows rows{call.rows, {}, scales_offset(call.rows, call.row_bytes)};
  rows.counts.assign(parts_->desk->counts[index], parts_->desk->counts[index] + call.shape.local_experts);
  rows.overflowed = std::atomic_ref(parts_->desk->overflows[index]).exchange(0) != 0;
  const auto nbytes = static_cast<std::uint64_t>(rows.scales_offset + rows.count * call.scale_bytes);
  Pool& pool = *parts_->membership->pool;
  // On the host, fresh pages would cost more than the copy.
  if (!call.direct && !parts_->options.place.on_gpu()) rows.pooled = pool.take(nbytes);
  if (Memory offered = std::exchange(lane.offered, {}); nbytes > 0 && nbytes <= offered.nbytes) {
    if (offered.keeper) pool.shorten(offered, nbytes);
    rows.pooled = std::move(offered);
  }
  return rows;
}

void ExpertGroup::place_tokens(int index, const Arrivals& arrivals, void* stream) {
  const auto lock = parts_->lock();
  Call call = parts_->pending(index, false).call;
  parts_->lanes[static_cast<std::size_t>(index)].reset();
  call.output = static_cast<char*>(arrivals.rows);
  call.scales = static_cast<char*>(arrivals.scales);
  call.row_experts = arrivals.experts;
  call.row_weights = arrivals.weights;
  call.row_tokens = arrivals.tokens;
  call.keeps_weights = arrivals.keeps_weights;
  call.scale_panel = arrivals.scales_by_column ? std::max(call.shape.slab, 1) : 1;
  parts_->runner->run(call, Stage::gather, stream);
  if (!parts_->options.place.on_gpu()) parts_->check();
}

int ExpertGroup::send_results(const Results& results, bool fused, void* stream) {
  const auto lock = parts_->lock();
  parts_->check();
  Call& call = parts_->open_lane(combine_call(parts_->geometry(), results, fused)).call;
  const Shape& shape = call.shape;
  // With a row for each expert, adding a token's up here first sends fewer bytes.
  call.direct = fused && !shape.expand && shape.nodes == 1 && !shape.masks && !results.stride && !results.captured &&
                parts_->membership->pool->holds(results.rows);
  if (call.direct) call.pool_offset = call.input - parts_->arena;
  parts_->runner->run(call, Stage::share, stream);
  return call.lane;
}

void ExpertGroup::sum_results(int index, void* output, void* stream) {
  const auto lock = parts_->lock();
  Call call = parts_->pending(index, true).call;
  parts_->lanes[static_cast<std::size_t>(index)].reset();
  call.output = static_cast<char*>(output);
  if (!call.fused) parts_->runner->run(call, Stage::await_shares, stream);
  if (call.shape.nodes > 1 && !call.shape.alone) parts_->runner->run(call, Stage::forward, stream);
  parts_->runner->run(call, Stage::finish, stream);
  if (!parts_->options.place.on_gpu()) parts_->check();
}

void ExpertGroup::abandon(void* stream) {
  const auto lock = parts_->lock();
  if (parts_->membership)
    parts_->runner->run({.shape = parts_->shape(), .state = parts_->runner->state()}, Stage::abandon, stream);
}

void ExpertGroup::set_mask(int rank, bool masked, void* stream) {
  const auto lock = parts_->lock();
  const Shape& shape = parts_->shape();
  if (!shape.masks) throw std::invalid_argument("the group was made without mask_failures");
  require_within("rank", rank, 0, shape.ranks - 1);
  parts_->runner->run({.shape = shape, .state = parts_->runner->state(), .tokens = rank, .rows = masked ? 1 : 0},
                      Stage::mask, stream);
}

void ExpertGroup::read_masks(int* masks, void* stream) {
  const auto lock = parts_->lock();
  parts_->runner->run({.shape = parts_->shape(), .state = parts_->runner->state(), .counts = masks}, Stage::mask,
                      stream);
}

ExpertGroup::HandleSize ExpertGroup::handle_size(const Routing& routing) const {
  const auto lock = parts_->lock();
  const Shape shape = shape_for(parts_->geometry(), routing);
  const std::int64_t entries_at = Handle::entries_at(shape);
  return {entries_at + std::int64_t{3} * shape.ranks * shape.max_tokens * shape.top_k, entries_at};
}

std::optional<Memory> ExpertGroup::take_from_pool(std::uint64_t nbytes) {
  const auto lock = parts_->lock();
  parts_->check();
  return parts_->membership->pool->take(nbytes);
}

void ExpertGroup::check() const {
  const auto lock = parts_->lock();
  parts_->check();
}

ExpertGroup::Facts ExpertGroup::facts() const {
  const auto lock = parts_->lock();
  const Shape& shape = parts_->shape();
  Facts facts{parts_->nodes, parts_->runner->sms(), parts_->membership->buffer_bytes(), parts_->proxy->commands(),
              parts_->geometry().pool_bytes()};
  facts.segment_bytes = parts_->geometry().segment_bytes();
  facts.in_flight = std::ranges::any_of(parts_->lanes, [](const auto& lane) { return lane.has_value(); });
  for (int rank = 0; rank < shape.ranks; ++rank) {
    if (std::atomic_ref(parts_->desk->masked[rank]).load() != 0) facts.masked.push_back(rank);
  }
  return facts;
}

Stats ExpertGroup::stats() const { return parts_->endpoint->stats(); }

void ExpertGroup::note_capture() {
  const auto lock = parts_->lock();
  parts_->runner->keep_for_graphs();
}

void ExpertGroup::interrupt() {
  if (parts_->birth.inherited()) return;
  const auto lock = parts_->lock(Duration::zero());
  parts_->interrupt();
}

Duration ExpertGroup::timeout() const { return parts_->endpoint->timeout(); }

bool ExpertGroup::is_nested() const {
  if (parts_->birth.inherited()) return false;
  const std::unique_lock lock(parts_->mutex, std::try_to_lock);
  return lock && parts_->polling;
}

bool ExpertGroup::ends_calls() const { return parts_->ends_calls; }

void ExpertGroup::rejoin(const ExpertOptions& options, const AllGather& all_gather) {
  const auto lock = parts_->lock();
  if (parts_->closed) throw std::invalid_argument("the group is closed");
  parts_->refuse_nested_call();
  parts_->leave();
  parts_->ends_calls = false;
  parts_->options.num_experts = options.num_experts;
  parts_->options.hidden = options.hidden;
  parts_->options.max_tokens = options.max_tokens;
  parts_->options.pool_bytes = options.pool_bytes;
  parts_->options.late_timeout = options.late_timeout;
  try {
    parts_->join(all_gather);
  } catch (...) {
    parts_->runner->stop();  // its graphs may have been pointed at memory that is gone
    throw;
  }
}

void ExpertGroup::leave() {
  if (parts_->birth.inherited()) return;
  const auto lock = parts_->lock(timeout());
  if (parts_->polling) {
    parts_->ends_calls = true;
  } else {
    parts_->leave();
  }
}

bool ExpertGroup::close() {
  if (parts_->birth.inherited()) return true;
  const auto lock = parts_->lock(timeout());
  const bool is_first = !std::exchange(parts_->closed, true);
  leave();
  if (parts_->polling) return false;
  const Instant began = Clock::now();
  for (Parts::Retired& old : parts_->retired) {
    parts_->revoke(old);
    const Instant deadline = began + (is_first && !parts_->hurried ? old.close_timeout : kHurriedClose);
    while (!wait_for(old.revocations, kPollInterval, false) && Clock::now() < deadline) parts_->poll();
    if (!old.fenced()) return false;
  }
  parts_->endpoint->close_regardless(parts_->hurried ? kHurriedClose : parts_->endpoint->timeout());
  parts_->retired.clear();
  return true;
}

}  // namespace crossdock
