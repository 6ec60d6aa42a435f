#include "tests/engine/support/faulty_fabric.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <cstring>

#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/rdma/nic_backend.h"
#include "engine/rdma/packed_backend.h"

namespace crossdock::testing {
namespace {

constexpr unsigned kMaxSges = 3;
constexpr unsigned kMaxInlineBytes = 64;
constexpr std::uint64_t kLargeBytes = 1 << 20;

FaultyFabric* current = nullptr;

void copy_on_host(std::uint64_t to, std::uint64_t from, std::size_t length) {
  std::memcpy(os::pointer(to), os::pointer(from), length);
}

}  // namespace

struct FaultyFabric::Chain {
  struct Copy {
    WorkRequest request;
    Sge local;
    std::string inline_bytes;
  };

  std::vector<Copy> copies;
  std::size_t requests = 0;
  std::optional<std::uint32_t> immediate;
  std::uint64_t position = -2ULL;
  Instant due;
};

class FaultyFabric::FakeRegion final : public MemoryRegion {
 public:
  FakeRegion(FaultyFabric& fabric, const MemoryRequest& request) : fabric_(fabric) {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.record_blocking_call();
    fabric_.keys_[local_key = remote_key = ++fabric_.last_id_] = request;
    needs_flush = fabric_.needs_flush(request);
  }
  ~FakeRegion() override {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.record_blocking_call();
    fabric_.keys_.erase(local_key);
  }

 private:
  FaultyFabric& fabric_;
};

/// The fabric's mutex guards the events.
class FaultyFabric::FakeChannel final : public CompletionChannel {
 public:
  FakeChannel(FaultyFabric& fabric, std::size_t endpoint) : fabric_(fabric), endpoint_(endpoint) {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.record_blocking_call();
    ++fabric_.descriptors_[endpoint_];
  }
  ~FakeChannel() override {
    const std::scoped_lock lock(fabric_.mutex_);
    --fabric_.descriptors_[endpoint_];
  }

  int descriptor() const override { return descriptor_.get(); }
  void dispatch() override {
    std::unique_lock lock(fabric_.mutex_);
    eventfd_t ignored = 0;
    eventfd_read(descriptor_.get(), &ignored);
    const std::vector<std::function<void()>> events = std::exchange(events_, {});
    lock.unlock();
    for (const auto& on_event : events) on_event();
  }

  void announce(const std::function<void()>& on_event) {
    if (on_event) events_.push_back(on_event);
    eventfd_write(descriptor_.get(), 1);
  }

 private:
  FaultyFabric& fabric_;
  std::size_t endpoint_;
  os::Fd descriptor_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd"};
  std::vector<std::function<void()>> events_;
};

class FaultyFabric::FakeQueuePairs final : public QueuePairs {
 public:
  FakeQueuePairs(FaultyFabric& fabric, std::size_t its_endpoint, std::size_t its_nic, const QueueOptions& options)
      : endpoint(its_endpoint),
        nic(its_nic),
        retry_timeout(options.retry_timeout),
        chains(options.count),
        fabric_(fabric),
        depth_(std::min(options.depth, fabric.options_.depth)),
        channel_(std::static_pointer_cast<FakeChannel>(options.channel)),
        on_event_(channel_ ? options.on_event : nullptr) {
    if (!channel_ && !options.served) channel_ = std::make_shared<FakeChannel>(fabric_, endpoint);
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.record_blocking_call();
    fabric_.queue_pairs_[id_ = ++fabric_.last_id_] = this;
  }
  ~FakeQueuePairs() override {
    fabric_.options_.on_destroy_queue_pairs();
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.record_blocking_call();
    fabric_.queue_pairs_.erase(id_);
  }

  QueueLimits limits() const override {
    return {depth_, kMaxSges, kMaxInlineBytes, fabric_.options_.request_bytes,
            fabric_.options_.writes_complete_when_visible};
  }
  std::string address() const override { return Writer().put(id_).take(); }
  void connect(std::string_view address) override { other_end = Reader(address).get<std::uint64_t>(); }

  void post(unsigned queue, std::span<const WorkRequest> requests, std::span<const Sge> sges,
            std::optional<std::uint32_t> immediate) override {
    Chain chain{.requests = requests.size(), .immediate = immediate};
    for (WorkRequest request : requests) {
      const std::uint64_t first = request.address;
      for (const Sge& sge : sges.first(request.sge_count)) {
        Chain::Copy& copy = chain.copies.emplace_back(request, sge, std::string(request.is_inline ? sge.length : 0, 0));
        copy_on_host(os::address_of(copy.inline_bytes.data()), sge.address, copy.inline_bytes.size());
        request.address += sge.length;
      }
      EXPECT_TRUE(request.is_read == requests[0].is_read || !fabric_.options_.writes_complete_when_visible);
      EXPECT_LE(request.sge_count, kMaxSges);
      EXPECT_LE(request.address - first, request.is_inline ? kMaxInlineBytes : fabric_.options_.request_bytes);
      sges = sges.subspan(request.sge_count);
    }

    const std::scoped_lock lock(fabric_.mutex_);
    std::size_t outstanding = requests.size();
    for (const Chain& earlier : chains.at(queue)) outstanding += earlier.requests;
    EXPECT_LE(outstanding, depth_);
    if (!chain.copies.empty() && fabric_.carries_calls(chain) == fabric_.aims_at_calls_)
      chain.position = fabric_.posted_++;
    Instant& busy_until = fabric_.busy_until_[nic];
    busy_until = std::max(busy_until, Clock::now()) + fabric_.time_per_chain_[nic];
    chain.due = busy_until + fabric_.options_.max_delay * static_cast<int>(fabric_.random_() % 100) / 100;
    chains[queue].push_back(std::move(chain));
    fabric_.changed_.notify_one();
  }

  std::size_t poll(std::span<Completion> out) override {
    const std::scoped_lock lock(fabric_.mutex_);
    std::size_t count = 0;
    for (; count < out.size() && !completions_.empty(); completions_.pop_front()) out[count++] = completions_.front();
    return count;
  }

  int arm() override {
    if (!on_event_) channel_->dispatch();
    const std::scoped_lock lock(fabric_.mutex_);
    armed_ = true;
    return on_event_ ? -1 : channel_->descriptor();
  }

  void complete(const Completion& completion) {
    completions_.push_back(completion);
    if (std::exchange(armed_, false)) channel_->announce(on_event_);
  }

  const std::size_t endpoint;
  const std::size_t nic;
  const Duration retry_timeout;
  std::vector<std::deque<Chain>> chains;
  std::uint64_t other_end = 0;
  bool broken = false;

 private:
  FaultyFabric& fabric_;
  unsigned depth_;
  std::uint64_t id_ = 0;
  std::deque<Completion> completions_;
  std::shared_ptr<FakeChannel> channel_;
  std::function<void()> on_event_;
  bool armed_ = false;
};

class FaultyFabric::FakeNic final : public Nic {
 public:
  FakeNic(FaultyFabric& fabric, std::size_t endpoint, std::size_t index)
      : fabric_(fabric), endpoint_(endpoint), index_(index) {}

  std::uint64_t largest_region() const override { return fabric_.options_.largest_region; }
  std::unique_ptr<MemoryRegion> register_memory(const MemoryRequest& request) override {
    const bool refuses = (fabric_.options_.refusing & nic_bit(index_)) != 0 && request.size >= kLargeBytes;
    if (refuses || request.size > largest_region() || !fabric_.options_.can_register(request))
      throw Error(Fault::failed, "the NIC refuses to register that");
    return std::make_unique<FakeRegion>(fabric_, request);
  }
  std::unique_ptr<QueuePairs> create_queue_pairs(const QueueOptions& options) override {
    return std::make_unique<FakeQueuePairs>(fabric_, endpoint_, index_, options);
  }
  std::shared_ptr<CompletionChannel> create_completion_channel() override {
    return std::make_shared<FakeChannel>(fabric_, endpoint_);
  }
  bool has_data_direct() const override { return fabric_.options_.data_direct; }

 private:
  FaultyFabric& fabric_;
  std::size_t endpoint_;
  std::size_t index_;
};

FaultyFabric::FaultyFabric(Options fabric_options)
    : options_(std::move(fabric_options)), random_(options_.seed), thread_([this] { run(); }) {
  if (!options_.copy) options_.copy = copy_on_host;
  current = this;
  const auto usable = [](const Settings&, bool) { return std::string(); };
  backend_types().push_back({kTransport, "", false, usable,
                             [](const BackendContext& context) { return current->make_backend(kTransport, context); }});
  backend_types().push_back({kOtherTransport, "", false, usable, [](const BackendContext& context) {
                               return current->make_backend(kOtherTransport, context);
                             }});
}

std::unique_ptr<Backend> FaultyFabric::make_backend(const char* name, const BackendContext& context) {
  std::unique_lock lock(mutex_);
  const std::size_t endpoint = endpoints_.try_emplace(context.incarnation, endpoints_.size()).first->second;
  const std::size_t side = endpoint == 0 ? 0 : 1;
  std::vector<Port> ports;
  for (std::size_t index = 0; index < options_.nics; ++index) {
    const Port active{std::make_shared<FakeNic>(*this, endpoint, index),
                      {fmt::format("nic{}", index), options_.families[side][index], index},
                      1 << 30};
    Port& port = ports.emplace_back(active);
    if ((options_.late[side] & nic_bit(index)) == 0) continue;
    port.address.active = false;
    port.event_descriptor = port_events_.emplace_back(eventfd(0, EFD_CLOEXEC), "make an eventfd").get();
    port.read_events = [this, active] { return late_nics_are_up_ ? std::optional(active) : std::nullopt; };
  }
  lock.unlock();
  const Distances distances = side == 0 ? options_.distances : options_.later_distances.value_or(options_.distances);
  return make_nic_backend(name, context, ports, [distances](const Buffer&) { return distances; });
}

bool FaultyFabric::needs_flush(const MemoryRequest& request) const {
  return request.data_direct || (options_.data_direct && request.device < 0 && request.size >= kLargeBytes);
}

FaultyFabric::~FaultyFabric() {
  backend_types().resize(backend_types().size() - 2);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    EXPECT_EQ(queue_pairs_.size() + keys_.size(), 0) << "queues or registrations have outlived their endpoints";
  }
  changed_.notify_one();
  thread_.join();
}

void FaultyFabric::run() {
  for (std::unique_lock lock(mutex_); !stopping_;) {
    Instant next = Clock::now() + 1s;
    for (const auto& [id, end] : queue_pairs_) {
      for (unsigned queue = 0; queue < end->chains.size(); ++queue) {
        std::deque<Chain>& chains = end->chains[queue];
        for (; !end->broken && !chains.empty() && chains.front().position != stalled_position_; chains.pop_front()) {
          next = std::min(next, chains.front().due);
          if (chains.front().due > Clock::now()) break;
          carry(*end, queue, chains.front());
        }
      }
    }
    changed_.wait_until(lock, next);
  }
}

void FaultyFabric::record_blocking_call() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  blocking_callers_.emplace(name.data());
}

void FaultyFabric::check(MemoryKey key, std::uint64_t address, std::uint64_t length, bool by_peer, bool writes) const {
  const auto found = keys_.find(key);
  ASSERT_TRUE(found != keys_.end()) << "memory was deregistered while a work request used it";
  const MemoryRequest& registered = found->second;
  EXPECT_TRUE(address >= registered.address && address + length <= registered.address + registered.size);
  EXPECT_TRUE(registered.for_peers || !by_peer);
  EXPECT_FALSE(writes && (registered.read_only || (by_peer && registered.peers_read_only)));
}

void FaultyFabric::carry(FakeQueuePairs& from, unsigned queue, const Chain& chain) {
  const auto to = queue_pairs_.find(from.other_end);
  std::optional<Failure> failure;
  if (chain.position == failing_position_) failure = failure_;
  has_failed_ |= failure.has_value();
  if (to == queue_pairs_.end() || to->second->broken || link_down_[from.nic] || link_down_[to->second->nic] ||
      (options_.rail_only && from.nic != to->second->nic))
    failure = Failure::lost;

  if (std::ranges::any_of(chain.copies, [this](const auto& copy) { return copy.local.length > max_sge_bytes_; }))
    failure = Failure::lost;

  std::uint32_t nbytes = 0;
  for (const auto& [request, local, inline_bytes] : chain.copies) {
    if (failure == Failure::lost) break;
    if (!request.is_inline) check(local.key, local.address, local.length, false, request.is_read);
    check(request.key, request.address, local.length, true, !request.is_read);
    const std::uint64_t here = request.is_inline ? os::address_of(inline_bytes.data()) : local.address;
    const std::uint32_t length = failure == Failure::half_done ? local.length / 2 : local.length;
    const bool is_direct = !request.is_inline && keys_.contains(local.key) && needs_flush(keys_.at(local.key));
    if (is_direct && !request.is_read) {
      std::erase_if(unflushed_reads_, [&](const DelayedWrite& read) {
        if (read.end == from.nic) options_.copy(read.address, os::address_of(read.bytes.data()), read.bytes.size());
        return read.end == from.nic;
      });
    }
    if (is_direct && request.is_read && !failure) {
      DelayedWrite& unflushed = unflushed_reads_.emplace_back(from.nic, here, std::string(length, 0));
      options_.copy(os::address_of(unflushed.bytes.data()), request.address, length);
    } else if (failure != Failure::delayed) {
      request.is_read ? options_.copy(here, request.address, length) : options_.copy(request.address, here, length);
    } else if (!request.is_read) {
      DelayedWrite& late = delayed_writes_.emplace_back(from.other_end, request.address, std::string(length, 0));
      options_.copy(os::address_of(late.bytes.data()), here, length);
    }
    nbytes += length;
  }
  if (chain.immediate && (!failure || failure == Failure::unacknowledged)) {
    to->second->complete({.kind = Completion::Kind::received, .nbytes = nbytes, .immediate = *chain.immediate});
  }
  carried_ += nbytes > 0 && carries_calls(chain) == aims_at_calls_ ? 1U : 0U;
  from.broken = failure.has_value();
  from.complete(failure ? Completion{.kind = Completion::Kind::failed, .reason = "an injected failure"}
                        : Completion{.queue = queue});
}

bool FaultyFabric::carries_calls(const Chain& chain) const {
  const auto target = keys_.find(chain.copies.front().request.key);
  return chain.immediate && target != keys_.end() && target->second.size == kCallRingBytes;
}

void FaultyFabric::aim_at_calls() {
  const std::scoped_lock lock(mutex_);
  aims_at_calls_ = true;
}

void FaultyFabric::fail_at(std::uint64_t position, Failure failure) {
  const std::scoped_lock lock(mutex_);
  failing_position_ = posted_ + position;
  failure_ = failure;
  has_failed_ = false;
}

bool FaultyFabric::has_failed() {
  const std::scoped_lock lock(mutex_);
  return has_failed_;
}

void FaultyFabric::stall_next(std::uint64_t skipped) {
  const std::scoped_lock lock(mutex_);
  stalled_position_ = posted_ + skipped;
}

bool FaultyFabric::has_stalled() {
  const std::scoped_lock lock(mutex_);
  return posted_ > stalled_position_;
}

void FaultyFabric::resume() {
  const std::scoped_lock lock(mutex_);
  stalled_position_ = -1ULL;
  changed_.notify_one();
}

void FaultyFabric::deliver_delayed_writes() {
  const std::scoped_lock lock(mutex_);
  for (const DelayedWrite& late : std::exchange(delayed_writes_, {})) {
    if (queue_pairs_.contains(late.end))
      options_.copy(late.address, os::address_of(late.bytes.data()), late.bytes.size());
  }
}

void FaultyFabric::set_link_down(std::size_t nic, bool down) {
  const std::scoped_lock lock(mutex_);
  link_down_.at(nic) = down;
}

void FaultyFabric::bring_up_late_nics() {
  const std::scoped_lock lock(mutex_);
  late_nics_are_up_ = true;
  for (const os::Fd& events : port_events_) eventfd_write(events.get(), 1);
}

void FaultyFabric::lose_all_above(std::uint64_t nbytes) {
  const std::scoped_lock lock(mutex_);
  max_sge_bytes_ = nbytes;
}

void FaultyFabric::slow_down(std::size_t nic, Duration each) {
  const std::scoped_lock lock(mutex_);
  time_per_chain_.at(nic) = each;
}

std::uint64_t FaultyFabric::carried() {
  const std::scoped_lock lock(mutex_);
  return carried_;
}

std::set<std::string> FaultyFabric::blocking_callers() {
  const std::scoped_lock lock(mutex_);
  return blocking_callers_;
}

std::vector<MemoryRequest> FaultyFabric::keys_to(std::uint64_t address) {
  const std::scoped_lock lock(mutex_);
  std::vector<MemoryRequest> found;
  for (const auto& [key, request] : keys_) {
    if (request.for_peers && address - request.address < request.size) found.push_back(request);
  }
  return found;
}

FaultyFabric::Usage FaultyFabric::usage_of(std::size_t endpoint) {
  const std::scoped_lock lock(mutex_);
  Usage usage{.descriptors = descriptors_[endpoint]};
  for (const auto& [id, end] : queue_pairs_) {
    if (end->endpoint != endpoint) continue;
    usage.queue_pairs += end->chains.size();
    usage.longest_retry_timeout = std::max(usage.longest_retry_timeout, end->retry_timeout);
  }
  return usage;
}

std::size_t FaultyFabric::registrations_of(std::uint64_t address) {
  const std::scoped_lock lock(mutex_);
  return static_cast<std::size_t>(std::ranges::count_if(
      keys_, [&](const auto& entry) { return address - entry.second.address < entry.second.size; }));
}

std::size_t FaultyFabric::registrations() {
  const std::scoped_lock lock(mutex_);
  return static_cast<std::size_t>(
      std::ranges::count_if(keys_, [](const auto& key) { return key.second.size != kCallRingBytes; }));
}

}  // namespace crossdock::testing
