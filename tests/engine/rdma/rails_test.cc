// Striping and failover, over NICs that misbehave.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <numeric>

#include "crossdock/info.h"
#include "engine/device/gpu.h"
#include "engine/memory/key_ranges.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/rdma/striper.h"
#include "tests/engine/support/faulty_fabric.h"

namespace crossdock::testing {
namespace {

using Mishap = FaultyFabric::Mishap;
using Words = std::vector<std::uint64_t>;

constexpr std::array kMishaps = {Mishap::lost, Mishap::half_done, Mishap::unacknowledged, Mishap::straggles};

template <class Condition>
bool eventually(const Condition& condition) {
  for (const Instant deadline = Clock::now() + 20s; Clock::now() < deadline; std::this_thread::sleep_for(1ms)) {
    if (condition()) return true;
  }
  return false;
}

Memory memory_of(Words& words) { return {.data = words.data(), .nbytes = 8 * words.size()}; }

struct Shape {
  std::uint64_t block_bytes = 4096;
  std::uint64_t blocks = 256;
};

/// A holder and an owner, with blocks that are shuffled on both sides, and a counter.
class Scene {
 public:
  explicit Scene(FaultyFabric::Plan plan = {}, Shape shape = {},
                 const std::vector<std::string>& transports = {FaultyFabric::kTransport})
      : fabric(std::move(plan)),
        ours(shape.blocks * shape.block_bytes / 8),
        theirs(ours.size()),
        owner({.name = "owner", .listen = "127.0.0.1", .transports = transports}),
        holder({.name = "holder", .listen = "127.0.0.1", .transports = transports}),
        local(holder.register_memory(memory_of(ours))),
        owned(owner.register_memory(memory_of(theirs))),
        ticket(owner.export_span(owned)),
        remote(holder.open(ticket)),
        signal_(holder.open(owner.export_span(owner.borrow(memory_of(counter_))))),
        ids_(shape.blocks),
        shape_{shape.block_bytes} {
    std::iota(ids_.begin(), ids_.end(), 0);
    std::ranges::shuffle(ids_, std::mt19937(shape.blocks));
  }

  /// Moves fresh contents, with a signal and a notification.
  Transfer post(Action action) {
    Words& source = action == Action::write ? ours : theirs;
    std::iota(source.data(), source.data() + source.size(), ++rounds_ << 32);  // iterators are slow unoptimised
    const TransferOptions news{.notify = fmt::to_string(rounds_), .signal = signal_};
    const Span here = local.blocks(ids_, shape_);
    const RemoteSpan there = remote.blocks(ids_, shape_);
    return action == Action::write ? holder.write(here, there, news) : holder.read(there, here, news);
  }

  /// The bytes are there when the news is, and the news comes once.
  void expect_success(const Transfer& transfer) {
    const std::vector<Notification> notes = owner.notifications(20s);
    EXPECT_TRUE(ours == theirs);
    transfer.wait();
    ASSERT_EQ(notes.size(), 1);
    EXPECT_EQ(notes[0].payload, fmt::to_string(rounds_));
    EXPECT_EQ(counter_[0], rounds_);
    EXPECT_TRUE(owner.notifications().empty());
  }

  Transfer move(Action action = Action::write) {
    Transfer transfer = post(action);
    expect_success(transfer);
    return transfer;
  }

  std::uint64_t written_by(const char* nic) const { return holder.stats().rdma_ports.at(nic).bytes_written; }
  bool says(std::string_view words) const { return peer_of(remote).explain().find(words) != std::string::npos; }
  bool both_rails_come_up() {
    return eventually([this] { return move().done() && says("up from nic0") && says("up from nic1"); });
  }

  FaultyFabric fabric;
  Words ours;
  Words theirs;

 private:
  Words counter_ = Words(1);

 public:
  Endpoint owner;
  Endpoint holder;
  Region local;
  Region owned;
  std::string ticket;
  Remote remote;

 private:
  Remote signal_;
  std::vector<std::int64_t> ids_;
  BlockShape shape_;
  std::uint64_t rounds_ = 0;
};

TEST(Rails, SlicesFinishInAnyOrderWithinAnyLimits) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](std::vector<std::uint64_t> choices) { return choices[random() % choices.size()]; };
    const Shape shape{pick({520, 4096, 40'008, 700'000})};
    Scene scene({.seed = seed,
                 .most_delay = 1ms,
                 .largest_region = pick({512 << 10, -1ULL}),
                 .work_bytes = pick({64 << 10, 1 << 30}),
                 .depth = static_cast<unsigned>(pick({8, 256}))},
                {shape.block_bytes, (3 << 20) / shape.block_bytes});
    EXPECT_EQ(scene.move(Action::write).path(), "one-sided");
    EXPECT_EQ(scene.move(Action::read).path(), "one-sided");
    EXPECT_EQ(scene.holder.stats().failovers, 0);
  }
}

class EveryPosition : public ::testing::TestWithParam<std::tuple<Action, Mishap, bool>> {};

TEST_P(EveryPosition, AFailedSliceIsSentAgainAndNeverLandsLate) {
  const auto [action, mishap, tiny] = GetParam();
  unsigned position = 0;
  for (;; ++position) {
    SCOPED_TRACE(position);
    Scene scene({.seed = position}, tiny ? Shape{64, 4096} : Shape{});
    ASSERT_TRUE(tiny ? scene.move().done() : scene.both_rails_come_up());
    scene.fabric.fail_at(position, mishap);
    EXPECT_EQ(scene.move(action).path(), tiny ? "packed" : "one-sided");
    if (!scene.fabric.struck()) break;
    const Stats stats = scene.holder.stats();
    EXPECT_TRUE(tiny || stats.failovers > 0);
    EXPECT_TRUE(tiny ||
                std::ranges::any_of(stats.transports, [](const auto& one) { return one.second.failovers > 0; }));
    scene.move();
    scene.fabric.deliver_stragglers();
    ASSERT_TRUE(scene.ours == scene.theirs);
  }
  EXPECT_GE(position, 4);
}

INSTANTIATE_TEST_SUITE_P(Rails, EveryPosition,
                         ::testing::Combine(::testing::Values(Action::write, Action::read),
                                            ::testing::ValuesIn(kMishaps), ::testing::Bool()));

TEST(Rails, AStragglerDoesNotLandAfterARevoke) {
  for (unsigned position = 0; position < 12; ++position) {
    Scene scene({.seed = position});
    ASSERT_TRUE(scene.both_rails_come_up());
    scene.fabric.fail_at(position, Mishap::straggles);
    const Transfer transfer = scene.post(Action::write);
    while (!scene.fabric.struck() && !transfer.done()) std::this_thread::yield();
    if (position % 2 == 0) transfer.cancel();
    scene.owner.revoke(scene.ticket).wait();
    std::ranges::fill(scene.theirs, 7);
    scene.fabric.deliver_stragglers();
    ASSERT_TRUE(transfer.wait_for(20s));
    EXPECT_EQ(std::ranges::count(scene.theirs, 7), scene.theirs.size());
  }
}

TEST(Rails, ACancelledWriteNeverLandsOnALaterOne) {
  Scene scene;
  ASSERT_TRUE(scene.both_rails_come_up());
  scene.fabric.fail_at(0, Mishap::straggles);
  scene.fabric.stall_next();
  const Transfer cancelled = scene.holder.write(scene.local, scene.remote);
  const std::jthread later([&] {
    std::this_thread::sleep_for(20ms);
    scene.fabric.resume();
  });
  std::this_thread::sleep_for(5ms);
  cancelled.cancel();
  scene.move();
  scene.fabric.deliver_stragglers();
  EXPECT_TRUE(scene.ours == scene.theirs);
}

TEST(Rails, WithEveryRailCutTheNextTransportFinishesUntilOneReturns) {
  Scene scene({}, {}, {FaultyFabric::kTransport, "tcp"});
  ASSERT_TRUE(scene.both_rails_come_up());
  scene.fabric.set_cut(0, true);
  EXPECT_EQ(scene.move().transport(), FaultyFabric::kTransport);

  scene.fabric.stall_next();
  const Transfer transfer = scene.post(Action::write);
  scene.fabric.set_cut(1, true);
  scene.fabric.resume();
  scene.expect_success(transfer);
  EXPECT_TRUE(transfer.transport().ends_with("tcp"));
  EXPECT_EQ(scene.move(Action::read).transport(), "tcp");
  EXPECT_TRUE(scene.says("down from nic0 to nic0: a mishap"));

  scene.fabric.set_cut(0, false);
  EXPECT_TRUE(eventually([&] { return scene.move().transport() == FaultyFabric::kTransport; }));
  scene.fabric.set_cut(1, false);
  EXPECT_TRUE(scene.both_rails_come_up());
}

TEST(Rails, RailsThatLoseOnlyLargePacketsAreGivenUpThoughSmallTransfersPass) {
  for (const Shape shape : {Shape{}, Shape{64, 4096}}) {
    Scene scene({}, shape, {FaultyFabric::kTransport, "tcp"});
    scene.move();
    scene.fabric.lose_all_above(2048);
    const Transfer bulk = scene.post(Action::read);
    const std::vector<std::int64_t> ids(300);
    const Region aside = scene.holder.allocate(8);
    while (!bulk.done()) scene.holder.read(scene.remote.blocks(ids, {1}), aside.blocks(ids, {1})).wait();
    scene.expect_success(bulk);
    EXPECT_EQ(bulk.transport(), "tcp");
  }
}

TEST(Rails, ANicOfAKindThatThePeerLacksIsPassedOver) {
  Scene scene({.families = {{{1, 1}, {1, 2}}}}, {64, 4096});
  for (const Action action : {Action::write, Action::read, Action::write})
    EXPECT_EQ(scene.move(action).path(), "packed");
}

TEST(Rails, WithNoOtherTransportATransferWaitsOutAnOutage) {
  Scene scene;
  ASSERT_TRUE(scene.both_rails_come_up());
  for (const std::size_t nic : {0U, 1U}) scene.fabric.set_cut(nic, true);
  const Transfer transfer = scene.post(Action::write);
  EXPECT_FALSE(transfer.wait_for(200ms));
  scene.fabric.set_cut(1, false);
  scene.expect_success(transfer);
}

TEST(Rails, AWindowOfSlicesWaitsForTheOldestWhichProceeds) {
  Scene scene({.most_delay = {}, .work_bytes = 4096}, {4096, 4 * Striper::kWindow});
  ASSERT_TRUE(scene.both_rails_come_up());
  const std::uint64_t before = scene.fabric.carried();
  scene.fabric.stall_next();
  const Transfer transfer = scene.post(Action::write);
  EXPECT_TRUE(eventually([&] { return scene.fabric.carried() - before > Striper::kWindow / 2; }));
  EXPECT_FALSE(transfer.wait_for(50ms));
  EXPECT_LT(scene.fabric.carried() - before, Striper::kWindow);
  EXPECT_TRUE(scene.owner.notifications().empty());
  scene.fabric.resume();
  scene.expect_success(transfer);
}

TEST(Rails, ASlowRailGetsLess) {
  Scene scene({}, {32768, 1024});
  ASSERT_TRUE(scene.both_rails_come_up());
  scene.fabric.slow_down(0, 30ms);
  const std::array before = {scene.written_by("nic0"), scene.written_by("nic1")};
  scene.move();
  EXPECT_LT(3 * (scene.written_by("nic0") - before[0]), scene.written_by("nic1") - before[1]);
}

TEST(Rails, AShortTransferPassesLongOnes) {
  for (const Action action : {Action::write, Action::read}) {
    Scene scene({}, {1 << 20, 16});
    ASSERT_TRUE(scene.both_rails_come_up());
    const auto post = [&](std::uint64_t nbytes, const std::string& name) {
      const Span here = scene.local.slice(0, nbytes);
      const RemoteSpan there = scene.remote.slice(0, nbytes);
      return action == Action::write ? scene.holder.write(here, there, {.notify = name})
                                     : scene.holder.read(there, here, {.notify = name});
    };
    for (const std::size_t nic : {0U, 1U}) scene.fabric.slow_down(nic, 2ms);
    std::vector<Transfer> long_ones;
    while (long_ones.size() < 40) long_ones.push_back(post(scene.local.nbytes(), "long"));
    const std::size_t before = scene.owner.notifications().size();
    post(128 << 10, "short").wait();
    const std::vector<Notification> ended = scene.owner.notifications();
    for (const Transfer& transfer : long_ones) transfer.request_cancel();
    EXPECT_LT(before, 20);
    EXPECT_LT(std::ranges::find(ended, "short", &Notification::payload) - ended.begin(), 4);
  }
}

TEST(Rails, NoCallThatMayBlockIsMadeByAThreadThatMovesData) {
  Scene scene;
  ASSERT_TRUE(scene.both_rails_come_up());
  scene.fabric.fail_at(0, Mishap::lost);
  scene.move();
  ASSERT_TRUE(scene.both_rails_come_up());
  EXPECT_EQ(scene.fabric.blocked_threads(), (std::set<std::string>{"crossdock-block", "crossdock-conn"}));
}

TEST(Rails, CancellingGivesUpAPausedRailAndFailsNoOtherTransfer) {
  Scene scene;
  ASSERT_TRUE(scene.both_rails_come_up());
  const Region aside = scene.holder.allocate(8);
  scene.holder.read(scene.remote.slice(0, 8), aside).wait();
  scene.fabric.stall_next();
  const Transfer stuck = scene.holder.read(scene.remote.slice(0, 8), aside);
  ASSERT_TRUE(eventually([&] { return scene.fabric.stalls(); }));
  const Transfer other = scene.post(Action::read);
  EXPECT_TRUE(stuck.request_cancel());
  EXPECT_TRUE(stuck.wait_for(2s));  // with nothing cancelled, a rail waits for 2.5 s
  scene.expect_success(other);
}

TEST(Rails, TheNearestNicCarriesAllUntilItIsCut) {
  Scene scene({.distances = {3, 0}});
  ASSERT_TRUE(scene.both_rails_come_up());
  const std::uint64_t before = scene.written_by("nic0");
  scene.move();
  EXPECT_EQ(scene.written_by("nic0"), before);
  scene.fabric.set_cut(1, true);
  scene.move();
  EXPECT_GT(scene.written_by("nic0"), before);
}

TEST(Rails, MemoryIsRegisteredOnceAndUntilItsRegionCloses) {
  Scene scene;
  ASSERT_TRUE(scene.both_rails_come_up());
  const std::size_t before = scene.fabric.registrations();
  scene.holder.write(scene.local, scene.holder.open(scene.owner.export_span(scene.owned))).wait();
  Words few(100);
  scene.holder.write(scene.holder.borrow(memory_of(few)), scene.remote.slice(0, 800)).wait();
  EXPECT_EQ(scene.fabric.registrations(), before);
  scene.local.close();
  scene.owned.close();
  EXPECT_TRUE(eventually([&] { return scene.fabric.registrations() == before - 4; }));
}

TEST(Rails, AReadOnlyTicketGetsAKeyThatCannotWrite) {
  Scene scene;
  ASSERT_TRUE(scene.both_rails_come_up());
  const Region owned = scene.owner.allocate(scene.local.nbytes());
  auto* const words = static_cast<std::uint64_t*>(owned.memory().data);
  const auto open = [&](const Span& span, Access access) {
    return scene.holder.open(scene.owner.export_span(span, access));
  };
  const auto keys = [&](bool read_only) {
    return std::ranges::count(scene.fabric.keys_to(os::address_of(words)), read_only, &MemoryRequest::peers_read_only);
  };
  const auto read_through_new_tickets = [&] {
    for (std::uint64_t index = 1; index < 4; ++index) {
      words[index] += index;
      scene.holder.read(open(owned.slice(8 * index, 8 * index + 8), Access::read), scene.local.slice(0, 8)).wait();
      EXPECT_EQ(scene.ours[0], words[index]);
    }
  };

  read_through_new_tickets();
  EXPECT_EQ(std::pair(keys(true), keys(false)), std::pair(2L, 0L));  // one for each NIC
  scene.holder.write(scene.local, open(owned, Access::read_write)).wait();
  read_through_new_tickets();
  EXPECT_EQ(std::pair(keys(true), keys(false)), std::pair(2L, 2L));

  const std::size_t mappings = scene.holder.stats().mappings;
  owned.close();
  EXPECT_TRUE(eventually([&] { return keys(true) + keys(false) == 0; }));
  EXPECT_TRUE(eventually([&] { return scene.holder.stats().mappings == mappings - 2; }));
}

TEST(Rails, ABareTensorSharesTheKeysOfARegionRoundItAndOtherwiseKeepsItsOwn) {
  KeyRanges ranges;
  std::shared_ptr<KeyRange> region = ranges.add_registered(1000, 1000);
  EXPECT_EQ(ranges.borrow(1500, 500), region);
  const std::weak_ptr<KeyRange> across = ranges.borrow(1500, 501);
  EXPECT_EQ(ranges.borrow(1500, 501), across.lock());
  EXPECT_EQ(across.lock()->size, 501);
  region.reset();
  EXPECT_EQ(ranges.borrow(1500, 500)->size, 500);
  for (std::uint64_t index = 0; index < KeyRanges::kMaxBorrowed; ++index) ranges.borrow(index, 1);
  EXPECT_TRUE(across.expired());
}

TEST(Rails, MemoryThatCannotBeRegisteredTakesTheNextTransport) {
  for (const bool owners : {false, true}) {
    const auto pins = [=](const MemoryRequest& request) {
      return request.size < 1 << 20 || request.for_peers != owners;
    };
    Scene scene({.pins = pins}, {}, {FaultyFabric::kTransport, "tcp"});
    EXPECT_EQ(scene.move().transport(), "tcp");
  }
}

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto bound = gpu().bind_thread(0);
  EXPECT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...), 0) << name;
}

// Any two addresses, as a NIC that reaches the GPU would.
void copy_by_driver(std::uint64_t to, std::uint64_t from, std::size_t length) {
  call_driver("cuMemcpy", to, from, length);
  call_driver("cuStreamSynchronize", static_cast<void*>(nullptr));
}

/// Plain GPU memory, which could hold many tensors.
class GpuAllocation {
 public:
  GpuAllocation() { call_driver("cuMemAlloc_v2", &base_, std::size_t{8} << 20); }
  ~GpuAllocation() { call_driver("cuMemFree_v2", base_); }

  std::uint64_t at(std::uint64_t offset) const { return base_ + offset; }
  Memory tensor(std::uint64_t offset, std::uint64_t nbytes) const {
    return {.data = os::pointer(at(offset)), .nbytes = nbytes, .place = {MemoryKind::cuda, 0}};
  }
  bool copies_are_synchronous() const {
    constexpr int kSyncMemops = 6;  // CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
    unsigned value = 0;
    call_driver("cuPointerGetAttribute", &value, kSyncMemops, base_);
    return value != 0;
  }

 private:
  std::uint64_t base_ = 0;
};

TEST(Rails, GpuMemoryThatANicRegistersTakesBlockingCopiesSynchronously) {
  if (info().gpus.empty()) GTEST_SKIP() << "needs a CUDA device";
  const GpuAllocation allocation;
  Scene scene({.copy = copy_by_driver});
  const Region region = scene.holder.register_memory(allocation.tensor(4096, scene.local.nbytes()));
  EXPECT_FALSE(allocation.copies_are_synchronous());
  scene.holder.write(region, scene.remote).wait();
  EXPECT_TRUE(allocation.copies_are_synchronous());
}

TEST(Rails, AKeyToGpuMemoryCoversNoOtherTensorOfItsAllocation) {
  if (info().gpus.empty()) GTEST_SKIP() << "needs a CUDA device";
  constexpr std::uint64_t kRegistered = 512;
  constexpr std::uint64_t kBare = (4 << 20) + 512;
  const GpuAllocation allocation;
  Scene scene({.copy = copy_by_driver});
  scene.move();
  const std::uint64_t size = scene.local.nbytes();
  const Region region = scene.owner.register_memory(allocation.tensor(kRegistered, 2 * size));

  for (const std::uint64_t offset : {kRegistered, kRegistered + size, kBare, kBare}) {
    const std::string ticket = scene.owner.export_span(scene.owner.borrow(allocation.tensor(offset, size)));
    const Remote there = scene.holder.open(ticket);
    scene.holder.write(scene.local, there).wait();
    Words landed(scene.ours.size());
    copy_by_driver(os::address_of(landed.data()), allocation.at(offset), size);
    EXPECT_TRUE(landed == scene.ours);
    scene.owner.revoke(ticket).wait();
  }
  for (const std::uint64_t offset : {kRegistered, kRegistered + 2 * size - 1, kBare, kBare + size - 1})
    EXPECT_EQ(scene.fabric.keys_to(allocation.at(offset)).size(), 2) << offset;  // one for each NIC
  for (const std::uint64_t offset : {kRegistered - 1, kRegistered + 2 * size, kBare - 1, kBare + size})
    EXPECT_EQ(scene.fabric.keys_to(allocation.at(offset)).size(), 0) << offset;
}

TEST(Rails, GpuMemoryIsRegisteredOrElseStaged) {
  if (info().gpus.empty()) GTEST_SKIP() << "needs a CUDA device";
  for (const bool direct : {true, false}) {
    constexpr std::uint64_t kBytes = 6 << 20;
    const auto pins = [=](const MemoryRequest& request) { return direct || request.size != kBytes; };
    Scene scene({.pins = pins, .copy = copy_by_driver}, {4096, 1024});
    scene.move();
    const std::uint64_t size = scene.local.nbytes();
    const Span here = scene.holder.allocate(kBytes, {MemoryKind::cuda, 0}).slice(0, size);
    const RemoteSpan there =
        scene.holder.open(scene.owner.export_span(scene.owner.allocate(kBytes, {MemoryKind::cuda, 0}))).slice(0, size);
    const auto expect_path = [&](const Transfer& transfer) {
      transfer.wait();
      EXPECT_EQ(transfer.path(), direct ? "one-sided" : "packed");
    };
    std::ranges::fill(scene.theirs, 0);
    expect_path(scene.holder.write(scene.local, there));
    expect_path(scene.holder.read(there, here));
    expect_path(scene.holder.write(here, scene.remote));
    EXPECT_TRUE(scene.ours == scene.theirs);
    EXPECT_EQ(scene.says("no GPUDirect"), !direct);
  }
}

}  // namespace
}  // namespace crossdock::testing
