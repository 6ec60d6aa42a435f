// What a channel does over NICs that delay, stall and fail.

#include "tests/engine/support/channel_ends.h"
#include "tests/engine/support/faulty_fabric.h"

namespace crossdock::testing {
namespace {

struct OverFaultyNics {
  explicit OverFaultyNics(FaultyFabric::Options options = {}, Duration timeout = kPatience)
      : fabric(std::move(options)), sides({FaultyFabric::kTransport, "tcp"}, {}, timeout) {}

  void post_and_submit(const std::vector<Channel::Block>& blocks, std::uint64_t user_data = 0) {
    ASSERT_EQ(holder.post(blocks, 1, 0, user_data), Channel::PostResult::ok);
    holder.channel.submit();
  }

  FaultyFabric fabric;
  BothSides sides;
  OwnerSide& owner = sides.owner;
  HolderSide& holder = sides.holder;
};

TEST(ChannelOverNics, AFailureAtAnyPositionNeverCountsTwiceOrSucceedsFalsely) {
  using enum FaultyFabric::Failure;
  constexpr std::uint64_t kWrites = 3;
  OverFaultyNics pair;
  for (const auto failure : {lost, half_done, unacknowledged, delayed}) {
    for (std::uint64_t position = 0; position < kWrites; ++position) {
      std::memset(pair.owner.memory.memory().data, 0, kWrites * 4096);
      const std::uint64_t before = pair.owner.counter(0);
      pair.fabric.fail_at(position, failure);
      std::uint64_t posted = 0;
      for (; posted < kWrites; ++posted) {
        ASSERT_EQ(pair.holder.post(scattered_blocks(4, 1024, posted * 4096), 1, 0, posted), Channel::PostResult::ok);
      }
      std::uint64_t succeeded = 0;
      for (const Channel::Completion& completion : pair.sides.collect(kWrites)) {
        succeeded += completion.fault ? 0U : 1U;
        EXPECT_EQ(completion.fault.value_or(Fault::failed), Fault::failed);
      }
      EXPECT_EQ(pair.holder.await_failure(), Fault::failed);
      const std::uint64_t counted = pair.owner.counter(0) - before;
      EXPECT_LE(succeeded, counted);
      EXPECT_LE(counted, position + (failure == unacknowledged ? 1 : 0));
      for (std::uint64_t write = 0; write < counted; ++write)
        EXPECT_TRUE(pair.sides.has(scattered_blocks(4, 1024, write * 4096)));
      pair.holder.channel.remove_target(pair.holder.target);
      pair.holder.target = pair.holder.channel.add_target(pair.holder.remote, pair.holder.counters);
    }
  }
  EXPECT_EQ(pair.holder.channel.path(pair.holder.target), "nic");
}

TEST(ChannelOverNics, AFailedWriteNeverLandsOnALaterOne) {
  // The owner is slow to close its end, so only the holder's waiting keeps the order.
  std::atomic<bool> slow = true;
  OverFaultyNics pair({.on_destroy_queue_pairs = [&] { std::this_thread::sleep_for(slow ? 100ms : 0ms); }});
  pair.holder.endpoint.write(pair.holder.memory.slice(0, 8), pair.holder.remote.slice(8, 16)).wait();
  pair.fabric.fail_at(0, FaultyFabric::Failure::delayed);
  pair.post_and_submit({{0, 0, 8}});
  repeat_until([&] { return pair.fabric.has_failed(); });
  pair.holder.channel.remove_target(pair.holder.target);
  pair.holder.endpoint.write(pair.holder.memory.slice(80, 88), pair.holder.remote.slice(0, 8)).wait();
  pair.fabric.deliver_delayed_writes();
  EXPECT_EQ(words_of(pair.owner.memory)[0], 11);
  slow = false;
}

TEST(ChannelOverNics, NorDoesItIfTheOwnerTakesLongerThanTheTimeoutToCloseItsEnd) {
  std::atomic<int> destroyed = 0;
  std::atomic<bool> armed = false;
  // The holder's end is the first to go.
  const auto delay_the_second = [&] { std::this_thread::sleep_for(armed && ++destroyed == 2 ? 2500ms : 0ms); };
  OverFaultyNics pair({.on_destroy_queue_pairs = delay_the_second}, 1s);
  const auto write = [&] {
    return pair.holder.endpoint.write(pair.holder.memory.slice(80, 88), pair.holder.remote.slice(0, 8));
  };
  write().wait();
  armed = true;
  pair.fabric.fail_at(0, FaultyFabric::Failure::delayed);
  pair.post_and_submit({{0, 0, 8}});
  repeat_until([&] { return pair.fabric.has_failed(); });
  pair.holder.channel.remove_target(pair.holder.target);
  repeat_until([&] {
    const Transfer later = write();
    return later.wait_for(kPatience) && !later.error();
  });
  pair.fabric.deliver_delayed_writes();
  EXPECT_EQ(words_of(pair.owner.memory)[0], 11);
}

TEST(ChannelOverNics, RevokeFencesAWriteThatIsStalledInTheNetwork) {
  OverFaultyNics pair;
  pair.fabric.stall_next();
  pair.post_and_submit({{0, 0, 4096}});
  ASSERT_TRUE(pair.fabric.has_stalled());
  pair.owner.endpoint.revoke(pair.owner.ticket).wait();
  pair.fabric.resume();
  EXPECT_EQ(pair.sides.collect(1).front().fault, Fault::access_denied);
  EXPECT_EQ(words_of(pair.owner.memory)[0], 0);
  EXPECT_EQ(pair.owner.counter(0), 0);
}

TEST(ChannelOverNics, ClosingASourceDoesNotWaitForAStalledWriteOrHoldUpOtherTargets) {
  OverFaultyNics pair;
  const Channel::TargetId other = pair.holder.channel.add_target(pair.holder.remote, pair.holder.counters);
  pair.fabric.stall_next();
  pair.post_and_submit({{0, 0, 4096}});
  pair.holder.memory.close();
  pair.fabric.resume();
  EXPECT_EQ(pair.sides.collect(1).front().fault, Fault::cancelled);
  pair.holder.target = other;
  EXPECT_FALSE(pair.sides.write({}));
  EXPECT_EQ(words_of(pair.owner.memory)[0], 0);
}

TEST(ChannelOverNics, AnOwnerThatNeverPollsMakesCountedWritesTimeOut) {
  OverFaultyNics pair({}, 1s);
  pair.post_and_submit({{0, 0, 8}});
  EXPECT_EQ(pair.holder.collect(1).front().fault, Fault::timeout);
  EXPECT_NE(std::string(pair.holder.channel.error(pair.holder.target)->what()).find("polled"), std::string::npos);
}

TEST(ChannelOverNics, TargetsShareOutTheNicsAndAvoidThoseThatAreDown) {
  OverFaultyNics pair;
  const auto written_by = [&](const char* nic) {
    pair.holder.channel.arm();
    return pair.holder.endpoint.stats().rdma_ports.at(nic).bytes_written;
  };
  const auto write_to_new_target = [&](std::uint64_t nbytes) {
    pair.holder.target = pair.holder.channel.add_target(pair.holder.remote, pair.holder.counters);
    EXPECT_FALSE(pair.sides.write({{0, 0, nbytes}}));
    return pair.holder.channel.path(pair.holder.target);
  };
  EXPECT_FALSE(pair.sides.write({{0, 0, 100}}));
  write_to_new_target(100);
  EXPECT_EQ(written_by("nic0"), 100);
  EXPECT_EQ(written_by("nic1"), 100);

  pair.fabric.set_link_down(0, true);
  for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(write_to_new_target(10), "nic");
  EXPECT_EQ(written_by("nic1"), 120);

  pair.fabric.set_link_down(1, true);
  EXPECT_EQ(write_to_new_target(1000), "transfers");
  EXPECT_TRUE(pair.sides.has({{0, 0, 1000}}));
}

TEST(ChannelOverNics, ASourceThatTheNicsRefuseIsAnErrorOrMakesATargetUseTransfers) {
  OverFaultyNics pair({.can_register = [](const MemoryRequest& request) { return request.size != 12288; }});
  const Region refused = pair.holder.endpoint.allocate(12288);
  EXPECT_THROW(pair.holder.channel.add_source(refused), Error);
  pair.holder.channel.remove_target(pair.holder.target);
  pair.holder.source = pair.holder.channel.add_source(refused);
  pair.holder.target = pair.holder.channel.add_target(pair.holder.remote, pair.holder.counters);
  EXPECT_EQ(pair.holder.channel.path(pair.holder.target), "transfers");
  words_of(refused)[0] = 9;
  EXPECT_FALSE(pair.sides.write({{0, 0, 8}}));
  EXPECT_EQ(words_of(pair.owner.memory)[0], 9);
}

TEST(ChannelOverNics, TheShallowestQueueCarriesTheLargestWrite) {
  OverFaultyNics pair({.max_delay = 0us, .depth = 1});
  const std::vector<Channel::Block> blocks = scattered_blocks(ChannelOptions{}.max_blocks, 64);
  EXPECT_FALSE(pair.sides.write(blocks));
  EXPECT_TRUE(pair.sides.has(blocks));
}

}  // namespace
}  // namespace crossdock::testing
