#include "tests/engine/support/faulty_fabric.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <cstring>

#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock::testing {
namespace {

constexpr unsigned kGather = 3;
constexpr unsigned kInline = 64;

FaultyFabric* current = nullptr;

void copy_on_host(std::uint64_t to, std::uint64_t from, std::size_t length) {
  std::memcpy(os::pointer(to), os::pointer(from), length);
}

}  // namespace

struct FaultyFabric::Chain {
  struct Copy {
    WorkRequest work;
    Sge local;
    std::string inlined;
  };

  std::vector<Copy> copies;
  std::size_t works = 0;
  std::optional<std::uint32_t> tag;
  std::uint64_t position = -2ULL;
  Instant due;
};

class FaultyFabric::Key final : public MemoryRegion {
 public:
  Key(FaultyFabric& fabric, const MemoryRequest& request) : fabric_(fabric) {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.note_blocking_call();
    fabric_.keys_[local = remote = ++fabric_.last_id_] = request;
  }
  ~Key() override {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.note_blocking_call();
    fabric_.keys_.erase(local);
  }

 private:
  FaultyFabric& fabric_;
};

class FaultyFabric::End final : public QueuePairs {
 public:
  End(FaultyFabric& fabric, std::size_t its_nic, const QueueShape& shape)
      : nic(its_nic), chains(shape.count), fabric_(fabric), depth_(std::min(shape.depth, fabric.plan_.depth)) {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.note_blocking_call();
    fabric_.ends_[id_ = ++fabric_.last_id_] = this;
  }
  ~End() override {
    const std::scoped_lock lock(fabric_.mutex_);
    fabric_.note_blocking_call();
    fabric_.ends_.erase(id_);
  }

  QueueLimits limits() const override { return {depth_, kGather, kInline, fabric_.plan_.work_bytes}; }
  std::string card() const override { return Writer().put(id_).take(); }
  void join(std::string_view card) override { mate = Reader(card).get<std::uint64_t>(); }

  void post(unsigned queue, std::span<const WorkRequest> works, std::span<const Sge> segments,
            std::optional<std::uint32_t> tag) override {
    Chain chain{.works = works.size(), .tag = tag};
    for (WorkRequest work : works) {
      const std::uint64_t first = work.address;
      for (const Sge& segment : segments.first(work.segments)) {
        Chain::Copy& copy = chain.copies.emplace_back(work, segment, std::string(work.inlined ? segment.length : 0, 0));
        copy_on_host(os::address_of(copy.inlined.data()), segment.address, copy.inlined.size());
        work.address += segment.length;
      }
      EXPECT_LE(work.segments, kGather);
      EXPECT_LE(work.address - first, work.inlined ? kInline : fabric_.plan_.work_bytes);
      segments = segments.subspan(work.segments);
    }

    const std::scoped_lock lock(fabric_.mutex_);
    std::size_t outstanding = works.size();
    for (const Chain& earlier : chains.at(queue)) outstanding += earlier.works;
    EXPECT_LE(outstanding, depth_);
    if (!chain.copies.empty()) chain.position = fabric_.posted_++;
    Instant& busy_until = fabric_.busy_until_[nic];
    busy_until = std::max(busy_until, Clock::now()) + fabric_.slowness_[nic];
    chain.due = busy_until + fabric_.plan_.most_delay * static_cast<int>(fabric_.random_() % 100) / 100;
    chains[queue].push_back(std::move(chain));
    fabric_.changed_.notify_one();
  }

  std::size_t poll(std::span<Completion> room) override {
    const std::scoped_lock lock(fabric_.mutex_);
    std::size_t count = 0;
    for (; count < room.size() && !completions_.empty(); completions_.pop_front()) room[count++] = completions_.front();
    return count;
  }

  int arm() override {
    const std::scoped_lock lock(fabric_.mutex_);
    eventfd_t rings = 0;
    eventfd_read(events_.get(), &rings);
    armed_ = true;
    return events_.get();
  }

  void complete(const Completion& completion) {
    completions_.push_back(completion);
    if (std::exchange(armed_, false)) eventfd_write(events_.get(), 1);
  }

  const std::size_t nic;
  std::vector<std::deque<Chain>> chains;
  std::uint64_t mate = 0;
  bool broken = false;

 private:
  FaultyFabric& fabric_;
  unsigned depth_;
  std::uint64_t id_ = 0;
  std::deque<Completion> completions_;
  os::Fd events_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd"};
  bool armed_ = false;
};

class FaultyFabric::EndpointInfo final : public Nic {
 public:
  EndpointInfo(FaultyFabric& fabric, std::size_t index) : fabric_(fabric), index_(index) {}

  std::uint64_t largest_region() const override { return fabric_.plan_.largest_region; }
  std::unique_ptr<MemoryRegion> pin(const MemoryRequest& request) override {
    if (request.size > largest_region() || !fabric_.plan_.pins(request))
      throw Error(Fault::failed, "it won't pin that");
    return std::make_unique<Key>(fabric_, request);
  }
  std::unique_ptr<QueuePairs> open(const QueueShape& shape) override {
    return std::make_unique<End>(fabric_, index_, shape);
  }

 private:
  FaultyFabric& fabric_;
  std::size_t index_;
};

FaultyFabric::FaultyFabric(Plan plan) : plan_(std::move(plan)), random_(plan_.seed), thread_([this] { run(); }) {
  if (!plan_.copy) plan_.copy = copy_on_host;
  current = this;
  const auto make = [](const BackendContext& context) {
    std::vector<Port> ports;
    const auto families = current->plan_.families[current->endpoints_++ == 0 ? 0 : 1];
    for (const std::size_t index : {0U, 1U}) {
      ports.push_back({std::make_shared<EndpointInfo>(*current, index),
                       {fmt::format("nic{}", index), families[index], index},
                       1 << 30});
    }
    return make_nic_backend(kTransport, context, ports, [](const Buffer&) { return current->plan_.distances; });
  };
  backend_types().push_back({kTransport, "", false, [](const Settings&, bool) { return std::string(); }, make});
}

FaultyFabric::~FaultyFabric() {
  backend_types().pop_back();
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    EXPECT_EQ(ends_.size() + keys_.size(), 0) << "queues or registrations have outlived their endpoints";
  }
  changed_.notify_one();
  thread_.join();
}

void FaultyFabric::run() {
  for (std::unique_lock lock(mutex_); !stopping_;) {
    Instant next = Clock::now() + 1s;
    for (const auto& [id, end] : ends_) {
      for (unsigned queue = 0; queue < end->chains.size(); ++queue) {
        std::deque<Chain>& chains = end->chains[queue];
        for (; !end->broken && !chains.empty() && chains.front().position != stalled_; chains.pop_front()) {
          next = std::min(next, chains.front().due);
          if (chains.front().due > Clock::now()) break;
          carry(*end, queue, chains.front());
        }
      }
    }
    changed_.wait_until(lock, next);
  }
}

void FaultyFabric::note_blocking_call() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  blocked_threads_.emplace(name.data());
}

void FaultyFabric::check(std::uint32_t key, std::uint64_t address, std::uint64_t length, bool by_peer,
                         bool writes) const {
  const auto found = keys_.find(key);
  ASSERT_TRUE(found != keys_.end()) << "memory was unregistered under a work";
  const MemoryRequest& pinned = found->second;
  EXPECT_TRUE(address >= pinned.address && address + length <= pinned.address + pinned.size);
  EXPECT_TRUE(pinned.for_peers || !by_peer);
  EXPECT_FALSE(writes && (pinned.read_only || (by_peer && pinned.peers_read_only)));
}

void FaultyFabric::carry(End& from, unsigned queue, const Chain& chain) {
  const auto to = ends_.find(from.mate);
  std::optional<Mishap> mishap;
  if (chain.position == doomed_) mishap = mishap_;
  struck_ |= mishap.has_value();
  if (to == ends_.end() || to->second->broken || cut_[from.nic] || cut_[to->second->nic]) mishap = Mishap::lost;

  if (std::ranges::any_of(chain.copies, [this](const auto& copy) { return copy.local.length > most_bytes_; }))
    mishap = Mishap::lost;

  std::uint32_t nbytes = 0;
  for (const auto& [work, local, inlined] : chain.copies) {
    if (mishap == Mishap::lost) break;
    if (!work.inlined) check(local.key, local.address, local.length, false, work.reads);
    check(work.key, work.address, local.length, true, !work.reads);
    const std::uint64_t here = work.inlined ? os::address_of(inlined.data()) : local.address;
    const std::uint32_t length = mishap == Mishap::half_done ? local.length / 2 : local.length;
    if (mishap != Mishap::straggles) {
      work.reads ? plan_.copy(here, work.address, length) : plan_.copy(work.address, here, length);
    } else if (!work.reads) {
      Straggler& late = stragglers_.emplace_back(from.mate, work.address, std::string(length, 0));
      plan_.copy(os::address_of(late.bytes.data()), here, length);
    }
    nbytes += length;
  }
  if (chain.tag && (!mishap || mishap == Mishap::unacknowledged)) {
    to->second->complete({.kind = Completion::Kind::arrival, .nbytes = nbytes, .tag = *chain.tag});
  }
  carried_ += nbytes > 0 ? 1 : 0;
  from.broken = mishap.has_value();
  from.complete(mishap ? Completion{.kind = Completion::Kind::failed, .why = "a mishap"} : Completion{.queue = queue});
}

void FaultyFabric::fail_at(std::uint64_t position, Mishap mishap) {
  const std::scoped_lock lock(mutex_);
  doomed_ = posted_ + position;
  mishap_ = mishap;
  struck_ = false;
}

bool FaultyFabric::struck() {
  const std::scoped_lock lock(mutex_);
  return struck_;
}

void FaultyFabric::stall_next() {
  const std::scoped_lock lock(mutex_);
  stalled_ = posted_;
}

bool FaultyFabric::stalls() {
  const std::scoped_lock lock(mutex_);
  return posted_ > stalled_;
}

void FaultyFabric::resume() {
  const std::scoped_lock lock(mutex_);
  stalled_ = -1ULL;
  changed_.notify_one();
}

void FaultyFabric::deliver_stragglers() {
  const std::scoped_lock lock(mutex_);
  for (const Straggler& late : std::exchange(stragglers_, {})) {
    if (ends_.contains(late.end)) plan_.copy(late.address, os::address_of(late.bytes.data()), late.bytes.size());
  }
}

void FaultyFabric::set_cut(std::size_t nic, bool cut) {
  const std::scoped_lock lock(mutex_);
  cut_.at(nic) = cut;
}

void FaultyFabric::lose_all_above(std::uint64_t nbytes) {
  const std::scoped_lock lock(mutex_);
  most_bytes_ = nbytes;
}

void FaultyFabric::slow_down(std::size_t nic, Duration each) {
  const std::scoped_lock lock(mutex_);
  slowness_.at(nic) = each;
}

std::uint64_t FaultyFabric::carried() {
  const std::scoped_lock lock(mutex_);
  return carried_;
}

std::set<std::string> FaultyFabric::blocked_threads() {
  const std::scoped_lock lock(mutex_);
  return blocked_threads_;
}

std::vector<MemoryRequest> FaultyFabric::keys_to(std::uint64_t address) {
  const std::scoped_lock lock(mutex_);
  std::vector<MemoryRequest> found;
  for (const auto& [key, request] : keys_) {
    if (request.for_peers && address - request.address < request.size) found.push_back(request);
  }
  return found;
}

std::size_t FaultyFabric::registrations() {
  const std::scoped_lock lock(mutex_);
  return keys_.size();
}

}  // namespace crossdock::testing
