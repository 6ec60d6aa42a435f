// Tests striping, failover and registration, over NICs that misbehave.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <future>

#include "crossdock/info.h"
#include "engine/device/gpu.h"
#include "engine/memory/key_ranges.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/rdma/striper.h"
#include "tests/engine/support/two_endpoints.h"

namespace crossdock::testing {
namespace {

using Failure = FaultyFabric::Failure;

constexpr std::array kFailures = {Failure::lost, Failure::half_done, Failure::unacknowledged, Failure::delayed};

TEST(Rails, SlicesFinishInAnyOrderWithinAnyLimits) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](std::vector<std::uint64_t> choices) { return choices[random() % choices.size()]; };
    const Shape shape{pick({520, 4096, 40'008, 700'000})};
    TwoEndpoints setup({.seed = seed,
                        .max_delay = 1ms,
                        .largest_region = pick({512 << 10, -1ULL}),
                        .request_bytes = pick({64 << 10, 1 << 30}),
                        .depth = static_cast<unsigned>(pick({8, 256}))},
                       {shape.block_bytes, (3 << 20) / shape.block_bytes});
    EXPECT_EQ(setup.move(Action::write).path(), "one-sided");
    EXPECT_EQ(setup.move(Action::read).path(), "one-sided");
    EXPECT_EQ(setup.holder.stats().failovers, 0);
  }
}

class EveryPosition : public ::testing::TestWithParam<std::tuple<Action, Failure, bool>> {};

TEST_P(EveryPosition, AFailedSliceIsSentAgainAndNeverArrivesLate) {
  const auto [action, failure, tiny] = GetParam();
  unsigned position = 0;
  for (;; ++position) {
    SCOPED_TRACE(position);
    TwoEndpoints setup({.seed = position}, tiny ? Shape{64, 4096} : Shape{});
    ASSERT_TRUE(tiny ? setup.move().done() : setup.both_rails_come_up());
    setup.fabric.fail_at(position, failure);
    EXPECT_EQ(setup.move(action).path(), tiny ? "packed" : "one-sided");
    if (!setup.fabric.has_failed()) break;
    const Stats stats = setup.holder.stats();
    EXPECT_TRUE(tiny || stats.failovers > 0);
    EXPECT_TRUE(tiny ||
                std::ranges::any_of(stats.transports, [](const auto& one) { return one.second.failovers > 0; }));
    setup.move();
    setup.fabric.deliver_delayed_writes();
    ASSERT_TRUE(setup.ours == setup.theirs);
  }
  EXPECT_GE(position, 4);
}

INSTANTIATE_TEST_SUITE_P(Rails, EveryPosition,
                         ::testing::Combine(::testing::Values(Action::write, Action::read),
                                            ::testing::ValuesIn(kFailures), ::testing::Bool()));

TEST(Rails, ADelayedWriteDoesNotArriveAfterARevoke) {
  for (unsigned position = 0; position < 12; ++position) {
    TwoEndpoints setup({.seed = position});
    ASSERT_TRUE(setup.both_rails_come_up());
    setup.fabric.fail_at(position, Failure::delayed);
    const Transfer transfer = setup.post(Action::write);
    while (!setup.fabric.has_failed() && !transfer.done()) std::this_thread::yield();
    if (position % 2 == 0) transfer.cancel();
    setup.owner.revoke(setup.ticket).wait();
    std::ranges::fill(setup.theirs, 7);
    setup.fabric.deliver_delayed_writes();
    ASSERT_TRUE(transfer.wait_for(20s));
    EXPECT_EQ(std::ranges::count(setup.theirs, 7), setup.theirs.size());
  }
}

TEST(Rails, ACancelledWriteNeverOverwritesALaterOne) {
  TwoEndpoints setup;
  ASSERT_TRUE(setup.both_rails_come_up());
  setup.fabric.fail_at(0, Failure::delayed);
  setup.fabric.stall_next();
  const Transfer cancelled = setup.holder.write(setup.local, setup.remote);
  const std::jthread later([&] {
    std::this_thread::sleep_for(20ms);
    setup.fabric.resume();
  });
  std::this_thread::sleep_for(5ms);
  cancelled.cancel();
  setup.move();
  setup.fabric.deliver_delayed_writes();
  EXPECT_TRUE(setup.ours == setup.theirs);
}

TEST(Rails, WithEveryRailCutTheNextTransportFinishesUntilOneReturns) {
  TwoEndpoints setup({}, {}, {FaultyFabric::kTransport, "tcp"});
  ASSERT_TRUE(setup.both_rails_come_up());
  setup.fabric.set_link_down(0, true);
  EXPECT_EQ(setup.move().transport(), FaultyFabric::kTransport);

  setup.fabric.stall_next();
  const Transfer transfer = setup.post(Action::write);
  setup.fabric.set_link_down(1, true);
  setup.fabric.resume();
  setup.expect_success(transfer);
  EXPECT_TRUE(transfer.transport().ends_with("tcp"));
  EXPECT_EQ(setup.move(Action::read).transport(), "tcp");
  EXPECT_TRUE(setup.explain_has("down from nic0 to nic0: an injected failure"));

  setup.fabric.set_link_down(0, false);
  EXPECT_TRUE(eventually([&] { return setup.move().transport() == FaultyFabric::kTransport; }));
  setup.fabric.set_link_down(1, false);
  EXPECT_TRUE(setup.both_rails_come_up());
}

TEST(Rails, RailsThatLoseOnlyLargePacketsAreGivenUpThoughSmallTransfersPass) {
  for (const Shape shape : {Shape{}, Shape{64, 4096}}) {
    TwoEndpoints setup({}, shape, {FaultyFabric::kTransport, "tcp"});
    setup.move();
    setup.fabric.lose_all_above(2048);
    const Transfer bulk = setup.post(Action::read);
    const std::vector<std::int64_t> ids(300);
    const Region scratch = setup.holder.allocate(8);
    while (!bulk.done()) setup.holder.read(setup.remote.blocks(ids, {1}), scratch.blocks(ids, {1})).wait();
    setup.expect_success(bulk);
    EXPECT_EQ(bulk.transport(), "tcp");
  }
}

TEST(Rails, ANicOfAKindThatThePeerLacksIsPassedOver) {
  TwoEndpoints setup({.families = {{{1, 1}, {1, 2}}}}, {64, 4096});
  for (const Action action : {Action::write, Action::read, Action::write})
    EXPECT_EQ(setup.move(action).path(), "packed");
}

TEST(Rails, WithNoOtherTransportATransferWaitsOutAnOutage) {
  TwoEndpoints setup;
  ASSERT_TRUE(setup.both_rails_come_up());
  for (const std::size_t nic : {0U, 1U}) setup.fabric.set_link_down(nic, true);
  const Transfer transfer = setup.post(Action::write);
  EXPECT_FALSE(transfer.wait_for(200ms));
  setup.fabric.set_link_down(1, false);
  setup.expect_success(transfer);
}

TEST(Rails, AFullWindowOfSlicesWaitsForItsOldestSlice) {
  TwoEndpoints setup({.max_delay = {}, .request_bytes = 4096}, {4096, 4 * Striper::kWindow});
  ASSERT_TRUE(setup.both_rails_come_up());
  const std::uint64_t before = setup.fabric.carried();
  setup.fabric.stall_next();
  const Transfer transfer = setup.post(Action::write);
  EXPECT_TRUE(eventually([&] { return setup.fabric.carried() - before > Striper::kWindow / 2; }));
  EXPECT_FALSE(transfer.wait_for(50ms));
  EXPECT_LT(setup.fabric.carried() - before, Striper::kWindow);
  EXPECT_TRUE(setup.owner.notifications().empty());
  setup.fabric.resume();
  setup.expect_success(transfer);
}

TEST(Rails, ASlowRailGetsLess) {
  TwoEndpoints setup({}, {32768, 1024});
  ASSERT_TRUE(setup.both_rails_come_up());
  setup.fabric.slow_down(0, 30ms);
  const std::array before = {setup.written_by("nic0"), setup.written_by("nic1")};
  setup.move();
  EXPECT_LT(3 * (setup.written_by("nic0") - before[0]), setup.written_by("nic1") - before[1]);
}

TEST(Rails, AShortTransferPassesLongOnes) {
  for (const Action action : {Action::write, Action::read}) {
    TwoEndpoints setup({}, {1 << 20, 16});
    ASSERT_TRUE(setup.both_rails_come_up());
    const auto post = [&](std::uint64_t nbytes, const std::string& name) {
      const Span here = setup.local.slice(0, nbytes);
      const RemoteSpan there = setup.remote.slice(0, nbytes);
      return action == Action::write ? setup.holder.write(here, there, {.notify = name})
                                     : setup.holder.read(there, here, {.notify = name});
    };
    for (const std::size_t nic : {0U, 1U}) setup.fabric.slow_down(nic, 2ms);
    std::vector<Transfer> long_ones;
    while (long_ones.size() < 40) long_ones.push_back(post(setup.local.nbytes(), "long"));
    const std::size_t before = setup.owner.notifications().size();
    post(128 << 10, "short").wait();
    const std::vector<Notification> ended = setup.owner.notifications();
    for (const Transfer& transfer : long_ones) transfer.request_cancel();
    EXPECT_LT(before, 20);
    EXPECT_LT(std::ranges::find(ended, "short", &Notification::payload) - ended.begin(), 4);
  }
}

TEST(Rails, NoCallThatMayBlockIsMadeByAThreadThatMovesData) {
  TwoEndpoints setup;
  ASSERT_TRUE(setup.both_rails_come_up());
  setup.fabric.fail_at(0, Failure::lost);
  setup.move();
  ASSERT_TRUE(setup.both_rails_come_up());
  EXPECT_EQ(setup.fabric.blocking_callers(), (std::set<std::string>{"crossdock-block", "crossdock-conn"}));
}

TEST(Rails, ClosingDestroysQueuePairsOutsideThePeersLock) {
  std::optional<Peer> peer;
  std::vector<std::future<void>> lockers;
  const auto expect_unlocked = [&, closing_thread = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != closing_thread || !peer) return;
    lockers.push_back(std::async(std::launch::async, [&] { const std::scoped_lock lock(peer->state()->mutex()); }));
    EXPECT_EQ(lockers.back().wait_for(10s), std::future_status::ready);
  };
  // The connect pool sometimes destroys the queue pairs first, if the owner replies to the goodbye in time.
  EXPECT_TRUE(eventually([&] {
    TwoEndpoints setup({.on_destroy_queue_pairs = expect_unlocked});
    EXPECT_TRUE(setup.both_rails_come_up());
    peer = peer_of(setup.remote);
    setup.holder.close();
    const bool destroyed_here = !std::exchange(lockers, {}).empty();
    peer.reset();
    return destroyed_here;
  }));
}

TEST(Rails, CancellingGivesUpAPausedRailAndFailsNoOtherTransfer) {
  TwoEndpoints setup;
  ASSERT_TRUE(setup.both_rails_come_up());
  const Region scratch = setup.holder.allocate(8);
  setup.holder.read(setup.remote.slice(0, 8), scratch).wait();
  setup.fabric.stall_next();
  const Transfer stuck = setup.holder.read(setup.remote.slice(0, 8), scratch);
  ASSERT_TRUE(eventually([&] { return setup.fabric.has_stalled(); }));
  const Transfer other = setup.post(Action::read);
  EXPECT_TRUE(stuck.request_cancel());
  EXPECT_TRUE(stuck.wait_for(2s));  // With nothing cancelled, a rail waits for 2.5 s.
  setup.expect_success(other);
}

TEST(Rails, MemoryIsRegisteredOnceAndUntilItsRegionCloses) {
  TwoEndpoints setup;
  ASSERT_TRUE(setup.both_rails_come_up());
  const std::size_t before = setup.fabric.registrations();
  setup.holder.write(setup.local, setup.holder.open(setup.owner.export_span(setup.owned))).wait();
  Words few(100);
  setup.holder.write(setup.holder.borrow(memory_of(few)), setup.remote.slice(0, 800)).wait();
  EXPECT_EQ(setup.fabric.registrations(), before);
  setup.local.close();
  setup.owned.close();
  EXPECT_TRUE(eventually([&] { return setup.fabric.registrations() == before - 4; }));
}

TEST(Rails, AReadOnlyTicketGetsAKeyThatCannotWrite) {
  TwoEndpoints setup;
  ASSERT_TRUE(setup.both_rails_come_up());
  const Region owned = setup.owner.allocate(setup.local.nbytes());
  auto* const words = static_cast<std::uint64_t*>(owned.memory().data);
  const auto open = [&](const Span& span, Access access) {
    return setup.holder.open(setup.owner.export_span(span, access));
  };
  const auto keys = [&](bool read_only) {
    return std::ranges::count(setup.fabric.keys_to(os::address_of(words)), read_only, &MemoryRequest::peers_read_only);
  };
  const auto read_through_new_tickets = [&] {
    for (std::uint64_t index = 1; index < 4; ++index) {
      words[index] += index;
      setup.holder.read(open(owned.slice(8 * index, 8 * index + 8), Access::read), setup.local.slice(0, 8)).wait();
      EXPECT_EQ(setup.ours[0], words[index]);
    }
  };

  read_through_new_tickets();
  EXPECT_EQ(std::pair(keys(true), keys(false)), std::pair(2L, 0L));  // Each NIC has one.
  setup.holder.write(setup.local, open(owned, Access::read_write)).wait();
  read_through_new_tickets();
  EXPECT_EQ(std::pair(keys(true), keys(false)), std::pair(2L, 2L));

  const std::size_t mappings = setup.holder.stats().mappings;
  owned.close();
  EXPECT_TRUE(eventually([&] { return keys(true) + keys(false) == 0; }));
  EXPECT_TRUE(eventually([&] { return setup.holder.stats().mappings == mappings - 2; }));
}

TEST(Rails, ABareTensorSharesTheKeysOfAnEnclosingRegionAndOtherwiseKeepsItsOwn) {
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

TEST(Rails, WritesThatCompleteWhenVisibleAreFollowedByNoRead) {
  TwoEndpoints setup({.writes_complete_when_visible = true});
  EXPECT_EQ(setup.move().path(), "one-sided");
}

TEST(Rails, TwoNicBackendsOfOneEndpointKeepTheirOwnKeysAndRails) {
  TwoEndpoints setup({}, {}, {FaultyFabric::kTransport, FaultyFabric::kOtherTransport});
  ASSERT_TRUE(setup.both_rails_come_up());
  Endpoint other({.listen = "127.0.0.1", .transports = {{FaultyFabric::kOtherTransport}}});
  Words words(setup.ours.size());
  const std::uint64_t before = setup.written_by("nic0") + setup.written_by("nic1");
  const Transfer transfer =
      setup.holder.write(setup.local, setup.holder.open(other.export_span(other.borrow(memory_of(words)))));
  transfer.wait();
  EXPECT_EQ(transfer.transport(), FaultyFabric::kOtherTransport);
  EXPECT_TRUE(words == setup.ours);
  EXPECT_EQ(setup.written_by("nic0") + setup.written_by("nic1") - before, setup.local.nbytes());

  other.read(other.open(setup.ticket), other.borrow(memory_of(words))).wait();
  EXPECT_EQ(setup.fabric.keys_to(os::address_of(setup.theirs.data())).size(), 4);  // Each NIC of each backend has one.
  EXPECT_EQ(setup.move().transport(), FaultyFabric::kTransport);
}

TEST(Rails, MemoryThatCannotBeRegisteredTakesTheNextTransport) {
  for (const bool owners : {false, true}) {
    const auto can_register = [=](const MemoryRequest& request) {
      return request.size < 1 << 20 || request.for_peers != owners;
    };
    TwoEndpoints setup({.can_register = can_register}, {}, {FaultyFabric::kTransport, "tcp"});
    EXPECT_EQ(setup.move().transport(), "tcp");
  }
}

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto bound = gpu().bind_thread(0);
  EXPECT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...), 0) << name;
}

// Copies between any two addresses, as a NIC that reaches the GPU would.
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
  TwoEndpoints setup({.copy = copy_by_driver});
  const Region region = setup.holder.register_memory(allocation.tensor(4096, setup.local.nbytes()));
  EXPECT_FALSE(allocation.copies_are_synchronous());
  setup.holder.write(region, setup.remote).wait();
  EXPECT_TRUE(allocation.copies_are_synchronous());
}

TEST(Rails, AKeyToGpuMemoryCoversNoOtherTensorOfItsAllocation) {
  if (info().gpus.empty()) GTEST_SKIP() << "needs a CUDA device";
  constexpr std::uint64_t kRegistered = 512;
  constexpr std::uint64_t kBare = (4 << 20) + 512;
  const GpuAllocation allocation;
  TwoEndpoints setup({.copy = copy_by_driver});
  setup.move();
  const std::uint64_t size = setup.local.nbytes();
  const Region region = setup.owner.register_memory(allocation.tensor(kRegistered, 2 * size));

  for (const std::uint64_t offset : {kRegistered, kRegistered + size, kBare, kBare}) {
    const std::string ticket = setup.owner.export_span(setup.owner.borrow(allocation.tensor(offset, size)));
    const Remote there = setup.holder.open(ticket);
    setup.holder.write(setup.local, there).wait();
    Words received(setup.ours.size());
    copy_by_driver(os::address_of(received.data()), allocation.at(offset), size);
    EXPECT_TRUE(received == setup.ours);
    setup.owner.revoke(ticket).wait();
  }
  for (const std::uint64_t offset : {kRegistered, kRegistered + 2 * size - 1, kBare, kBare + size - 1})
    EXPECT_EQ(setup.fabric.keys_to(allocation.at(offset)).size(), 2) << offset;  // Each NIC has one.
  for (const std::uint64_t offset : {kRegistered - 1, kRegistered + 2 * size, kBare - 1, kBare + size})
    EXPECT_EQ(setup.fabric.keys_to(allocation.at(offset)).size(), 0) << offset;
}

TEST(Rails, GpuMemoryIsRegisteredOrElseStaged) {
  if (info().gpus.empty()) GTEST_SKIP() << "needs a CUDA device";
  for (const bool direct : {true, false}) {
    constexpr std::uint64_t kBytes = 6 << 20;
    const auto can_register = [=](const MemoryRequest& request) { return direct || request.size != kBytes; };
    TwoEndpoints setup({.can_register = can_register, .copy = copy_by_driver}, {4096, 1024});
    setup.move();
    const std::uint64_t size = setup.local.nbytes();
    const Span here = setup.holder.allocate(kBytes, {MemoryKind::cuda, 0}).slice(0, size);
    const RemoteSpan there =
        setup.holder.open(setup.owner.export_span(setup.owner.allocate(kBytes, {MemoryKind::cuda, 0}))).slice(0, size);
    const auto expect_path = [&](const Transfer& transfer) {
      transfer.wait();
      EXPECT_EQ(transfer.path(), direct ? "one-sided" : "packed");
    };
    std::ranges::fill(setup.theirs, 0);
    expect_path(setup.holder.write(setup.local, there));
    expect_path(setup.holder.read(there, here));
    expect_path(setup.holder.write(here, setup.remote));
    EXPECT_TRUE(setup.ours == setup.theirs);
    EXPECT_EQ(setup.explain_has("no GPUDirect"), !direct);
  }
}

}  // namespace
}  // namespace crossdock::testing
