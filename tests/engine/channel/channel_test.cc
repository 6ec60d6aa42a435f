// What a channel does on every transport, with both sides in this process.

#include <poll.h>

#include <future>
#include <set>

#include "crossdock/limits.h"
#include "engine/endpoint/peer_parts.h"
#include "tests/engine/support/channel_ends.h"
#include "tests/engine/support/faulty_fabric.h"

namespace crossdock::testing {
namespace {

using Result = Channel::PostResult;
constexpr std::uint64_t kAll = OwnerSide::kBytes;

class AnyChannel : public ::testing::TestWithParam<std::string> {
 protected:
  BothSides connect(const ChannelOptions& options = {}) const { return BothSides({GetParam()}, options); }

 private:
  // Small pieces and requests make blocks cross the ends of both.
  FaultyFabric fabric_{{.largest_region = 512 << 10, .request_bytes = 96 << 10}};
};

std::vector<std::string> channel_transports() {
  std::vector<std::string> transports = process_transports();
  if (transports.front() == "tcp") transports.emplace_back(FaultyFabric::kTransport);
  return transports;
}

INSTANTIATE_TEST_SUITE_P(Channels, AnyChannel, ::testing::ValuesIn(channel_transports()),
                         [](const auto& test) { return test.param; });

bool all_zero(const Region& region) {
  static const std::vector<char> zeros(kAll);
  return std::memcmp(region.memory().data, zeros.data(), region.nbytes()) == 0;
}

/// Starts writes that together fill the target, and returns how many.
std::size_t flood(HolderSide& holder, std::size_t count = 8) {
  const std::uint64_t size = kAll / count;
  for (std::uint64_t at = 0; at < kAll; at += size) EXPECT_EQ(holder.post({{at, at, size}}), Result::ok);
  holder.channel.submit();
  return count;
}

TEST_P(AnyChannel, BytesAreThereWhenTheCounterRises) {
  BothSides sides = connect();
  EXPECT_EQ(sides.holder.channel.path(sides.holder.target),
            GetParam() == "tcp" || GetParam() == "shm" ? "transfers" : "nic");
  const std::vector<Channel::Block> blocks = scattered_blocks(1000, 1024);
  ASSERT_EQ(sides.holder.post(blocks, 65535, 2, 77), Result::ok);
  Channel::Completion completion;
  std::size_t ended = 0;
  repeat_until([&] {
    ended += sides.holder.channel.poll({&completion, 1});
    sides.owner.channel.poll({});
    return sides.owner.counter(2) != 0;
  });
  std::vector<char> expected(kAll);
  for (const Channel::Block& block : blocks) {
    std::memcpy(&expected[block.target_offset],
                static_cast<char*>(sides.holder.memory.memory().data) + block.source_offset, block.nbytes);
  }
  EXPECT_EQ(std::memcmp(expected.data(), sides.owner.memory.memory().data, kAll), 0);
  if (ended == 0) completion = sides.collect(1).front();
  EXPECT_EQ(completion.user_data, 77);
  EXPECT_EQ(completion.target, sides.holder.target);
  EXPECT_FALSE(completion.fault);
  EXPECT_TRUE(std::ranges::equal(words_of(sides.owner.counters), std::array{0U, 0U, 65535U, 0U}));
}

TEST_P(AnyChannel, AnEmptyWriteCountsAndVouchesForThoseThatHaveEnded) {
  BothSides sides = connect();
  const std::vector<Channel::Block> blocks = {{5, 9, kAll - 9}, {0, 0, 0}};
  EXPECT_FALSE(sides.write(blocks, 0));
  EXPECT_EQ(sides.owner.counter(0), 0);
  ASSERT_EQ(sides.holder.channel.post({.target = sides.holder.target, .add = 3}), Result::ok);
  EXPECT_FALSE(sides.collect(1).front().fault);
  EXPECT_EQ(sides.owner.counter(0), 3);
  EXPECT_TRUE(sides.has(blocks));
}

TEST_P(AnyChannel, EachWriteEndsOnceAndCountsOnceThroughAFullQueue) {
  constexpr std::uint64_t kWrites = 600;
  BothSides sides = connect({.depth = 200, .max_blocks = 40});
  std::multiset<std::uint64_t> ended;
  std::vector<Channel::Block> written;
  std::uint64_t posted = 0;
  std::uint64_t sum = 0;
  std::uint64_t refusals = 0;
  repeat_until([&] {
    for (; posted < kWrites; ++posted) {
      const auto blocks = scattered_blocks(posted % 9 == 0 ? 40 : posted % 3, 32, posted * 1280);
      const auto add = static_cast<std::uint32_t>(posted % 7);
      const Result result = sides.holder.post(blocks, add, 1, posted);
      if (result == Result::queue_full && ++refusals > 0) break;
      EXPECT_EQ(result, Result::ok);
      written.insert(written.end(), blocks.begin(), blocks.end());
      sum += add;
    }
    for (const Channel::Completion& completion : sides.collect(std::min<std::size_t>(50, posted - ended.size()))) {
      EXPECT_FALSE(completion.fault);
      ended.insert(completion.user_data);
    }
    return ended.size() == kWrites;
  });
  EXPECT_GT(refusals, 0);
  EXPECT_EQ(std::set(ended.begin(), ended.end()).size(), kWrites);
  EXPECT_EQ(sides.owner.counter(1), sum);
  EXPECT_TRUE(sides.has(written));
}

TEST_P(AnyChannel, CountsAreAtomicWithOtherAtomics) {
  constexpr std::uint64_t kRounds = 100;
  BothSides sides = connect();
  std::thread adder([&] {
    for (std::uint64_t round = 0; round < kRounds; ++round)
      sides.holder.endpoint.fetch_add(sides.holder.counters.slice(0, 8), 1 << 20).wait();
  });
  for (std::uint64_t round = 0; round < kRounds; ++round) EXPECT_FALSE(sides.write({}));
  adder.join();
  EXPECT_EQ(sides.owner.counter(0), kRounds + (kRounds << 20));
}

TEST_P(AnyChannel, ATargetWithNoCountersNeedsNoChannelAtItsOwner) {
  BothSides sides = connect();
  sides.owner.channel.close();
  sides.holder.target = sides.holder.channel.add_target(sides.holder.remote.slice(100, 200));
  EXPECT_EQ(sides.holder.post({{0, 0, 8}}, 1), Result::invalid);
  ASSERT_EQ(sides.holder.post({{8, 4, 96}}, 0), Result::ok);
  EXPECT_FALSE(sides.holder.collect(1).front().fault);
  sides.owner.endpoint.revoke(sides.owner.ticket).wait();
  EXPECT_TRUE(sides.has({{8, 104, 96}}));
}

TEST_P(AnyChannel, BadWritesAreRefusedBeforeAnyByteMoves) {
  BothSides sides = connect({.max_blocks = 2});
  HolderSide& holder = sides.holder;
  const Channel::Block good{0, 0, 8};
  for (const Channel::Block bad :
       {Channel::Block{kAll - 7, 0, 8}, {0, kAll - 7, 8}, {0, kAll + 1, 0}, {-8ULL, 0, 16}, {8, 8, -8ULL}}) {
    EXPECT_EQ(holder.post({good, bad}), Result::invalid);
  }
  EXPECT_EQ(holder.post({good, good, good}), Result::invalid);
  EXPECT_EQ(holder.post({good}, 1, OwnerSide::kCounters), Result::invalid);
  EXPECT_EQ(holder.post({good}, limits::kChannelAdd + 1), Result::invalid);
  EXPECT_EQ(holder.channel.post({.target = holder.target, .blocks = {&good, 1}}), Result::invalid);
  EXPECT_EQ(holder.channel.post({.source = holder.source, .blocks = {&good, 1}}), Result::invalid);
  EXPECT_FALSE(sides.write({}));
  EXPECT_TRUE(all_zero(sides.owner.memory));
  EXPECT_EQ(sides.owner.counter(0), 1);
}

TEST_P(AnyChannel, SetUpRefusesWhatTheTicketsOrTheChannelCannotDo) {
  BothSides sides = connect();
  auto& [owner, holder] = sides;
  const auto fault_of = [&](const Span& memory, Access access, const Span& counters) -> std::optional<Fault> {
    try {
      sides.holder.channel.add_target(sides.holder.endpoint.open(sides.owner.endpoint.export_span(memory, access)),
                                      sides.holder.endpoint.open(sides.owner.endpoint.export_span(counters)));
      return {};
    } catch (const Error& error) {
      return error.fault();
    }
  };
  EXPECT_EQ(fault_of(owner.memory, Access::read, owner.counters), Fault::access_denied);
  EXPECT_EQ(fault_of(owner.memory, Access::write, owner.memory.slice(0, 8)), Fault::access_denied);
  EXPECT_EQ(fault_of(owner.memory, Access::write, owner.counters.slice(4, 12)), Fault::failed);
  EXPECT_EQ(fault_of(owner.memory, Access::write, owner.counters.slice(8, 16)), std::nullopt);
  const std::array<std::int64_t, 2> ids{3, 1};
  EXPECT_THROW(fault_of(owner.memory.blocks(ids, {8}), Access::write, owner.counters), std::invalid_argument);
  EXPECT_THROW(holder.channel.add_target(holder.remote.blocks(ids, {8})), std::invalid_argument);
  EXPECT_THROW(holder.channel.add_target(holder.remote, holder.counters.slice(0, 4)), std::invalid_argument);
  EXPECT_THROW(owner.channel.add_target(holder.remote), std::invalid_argument);
  EXPECT_THROW(holder.channel.add_source(holder.memory.blocks(ids, {8})), std::invalid_argument);
  EXPECT_THROW(holder.channel.add_source(owner.memory), std::invalid_argument);
  EXPECT_THROW(owner.channel.add_counters(owner.memory.slice(4, 12)), std::invalid_argument);
  EXPECT_THROW(owner.endpoint.channel().add_counters(owner.counters.slice(8, 16)), std::invalid_argument);
  EXPECT_THROW(holder.endpoint.channel({.depth = 0}), std::invalid_argument);
  EXPECT_THROW(holder.endpoint.channel({.max_blocks = limits::kChannelBlocks + 1}), std::invalid_argument);
}

TEST_P(AnyChannel, RevokeFencesThoughNeitherSidePollsAndOtherTargetsGoOn) {
  BothSides sides = connect();
  auto& [owner, holder] = sides;
  const Region other = owner.endpoint.allocate(8);
  const Channel::TargetId other_target =
      holder.channel.add_target(holder.endpoint.open(owner.endpoint.export_span(other)), holder.counters.slice(8, 16));
  const std::size_t posted = flood(holder);
  owner.endpoint.revoke(owner.ticket).wait();
  std::memset(owner.memory.memory().data, 0, kAll);

  const std::vector<Channel::Completion> completions = sides.collect(posted);
  EXPECT_EQ(holder.await_failure(), Fault::access_denied);
  for (const auto& completion : completions)
    EXPECT_EQ(completion.fault.value_or(Fault::access_denied), Fault::access_denied);
  EXPECT_GE(owner.counter(0), successes(completions));
  EXPECT_LE(owner.counter(0), posted);
  EXPECT_EQ(holder.post({{0, 0, 8}}), Result::failed);

  holder.target = other_target;
  EXPECT_FALSE(sides.write({{16, 0, 8}}));
  EXPECT_EQ(words_of(other)[0], 3);
  EXPECT_EQ(owner.counter(1), 1);
  EXPECT_TRUE(all_zero(owner.memory));
}

TEST_P(AnyChannel, ClosingTheRegionOfTheCountersFencesThem) {
  BothSides sides = connect();
  const Memory counters = sides.owner.counters.memory();
  const std::size_t posted = flood(sides.holder);
  sides.owner.counters.close();
  std::memset(counters.data, 0, counters.nbytes);
  sides.collect(posted);
  EXPECT_EQ(sides.holder.await_failure(), Fault::access_denied);
  EXPECT_GE(sides.owner.channel.arm(), 0);
  EXPECT_EQ(*static_cast<const std::uint64_t*>(counters.data), 0);
}

TEST_P(AnyChannel, AClosedSourceIsNeverReadAgain) {
  BothSides sides = connect();
  const Memory source = sides.holder.memory.memory();
  const std::size_t posted = flood(sides.holder, 2);
  sides.holder.memory.close();
  std::memset(source.data, 0xff, source.nbytes);
  sides.collect(posted);
  EXPECT_NE(sides.holder.post({{0, 0, 8}}), Result::ok);
  sides.owner.endpoint.revoke(sides.owner.ticket).wait();
  EXPECT_EQ(std::ranges::count(words_of(sides.owner.memory), -1ULL), 0);
}

TEST_P(AnyChannel, RemovedIdsStayInvalidWhenTheirPlacesAreTaken) {
  BothSides sides = connect();
  HolderSide& holder = sides.holder;
  const Channel::Block block{0, 0, 8};
  const Channel::Write old{holder.source, holder.target, {&block, 1}};
  const std::size_t posted = flood(holder, 2);
  holder.channel.remove_target(holder.target);
  holder.channel.remove_source(holder.source);
  holder.target = holder.channel.add_target(holder.remote, holder.counters);
  holder.source = holder.channel.add_source(holder.memory.slice(8, 24));
  for (const auto& completion : sides.collect(posted)) EXPECT_EQ(completion.target, old.target);

  EXPECT_EQ(holder.channel.post({old.source, holder.target, old.blocks}), Result::invalid);
  EXPECT_EQ(holder.channel.post({holder.source, old.target, old.blocks}), Result::invalid);
  EXPECT_THROW(holder.channel.error(old.target), std::invalid_argument);
  EXPECT_FALSE(sides.write({block}));
  EXPECT_EQ(words_of(sides.owner.memory)[0], 2);
}

TEST_P(AnyChannel, WhateverIsClosedUnderAPollingThreadFailsTheTargetAndSaysWhy) {
  const std::vector<std::pair<std::function<void(BothSides&)>, Fault>> closers = {
      {[](BothSides& sides) { sides.holder.channel.close(); }, Fault::cancelled},
      {[](BothSides& sides) { sides.holder.endpoint.close(); }, Fault::cancelled},
      {[](BothSides& sides) { sides.holder.remote.close(); }, Fault::cancelled},
      {[](BothSides& sides) { sides.holder.counters.close(); }, Fault::cancelled},
      {[](BothSides& sides) { sides.owner.memory.close(); }, Fault::access_denied},
      {[](BothSides& sides) { sides.owner.channel.close(); }, Fault::peer_lost},
      {[](BothSides& sides) { sides.owner.endpoint.close(); }, Fault::peer_lost},
  };
  for (std::size_t index = 0; index < closers.size(); ++index) {
    SCOPED_TRACE(index);
    BothSides sides = connect();
    const Memory counters = sides.owner.counters.memory();
    std::atomic<std::uint64_t> succeeded = 0;
    auto writer = std::async(std::launch::async, [&] {
      std::uint64_t posted = 0;
      for (; sides.holder.post({{0, 0, 4096}}) == Result::ok; ++posted) succeeded += successes(sides.collect(1));
      return posted;
    });
    repeat_until([&] { return succeeded > 2; });
    closers[index].first(sides);
    const std::uint64_t posted = writer.get();
    const Fault fault = sides.holder.await_failure();
    // An owner that closes its endpoint revokes its tickets too, and a write may meet that first.
    if (index + 1 < closers.size() || fault != Fault::access_denied) {
      EXPECT_EQ(fault, closers[index].second);
    }
    const std::uint64_t counted = std::atomic_ref(*static_cast<std::uint64_t*>(counters.data)).load();
    EXPECT_GE(counted, succeeded);
    EXPECT_LE(counted, posted);
  }
}

TEST_P(AnyChannel, AnOwnerThatClosesOnceItSeesTheCounterDoesNotFailTheWrite) {
  BothSides sides = connect();
  ASSERT_EQ(sides.holder.post({{0, 0, 8}}), Result::ok);
  sides.holder.channel.submit();
  repeat_until([&] { return sides.owner.channel.poll({}) + sides.owner.counter(0) == 1; });
  sides.owner.channel.close();
  EXPECT_FALSE(sides.holder.collect(1).front().fault);
}

TEST_P(AnyChannel, SleepersAreWokenForCountersCompletionsAndFailures) {
  constexpr std::uint64_t kRounds = 20;
  BothSides sides = connect();
  const auto sleep_until = [](Channel& channel, const std::function<bool()>& look) {
    while (true) {
      pollfd descriptor{.fd = channel.arm(), .events = POLLIN};
      if (look()) return;
      if (::poll(&descriptor, 1, 5000) == 0) throw std::runtime_error("nothing has woken the channel");
    }
  };
  auto owner = std::async(std::launch::async, [&] {
    sleep_until(sides.owner.channel, [&] { return sides.owner.channel.poll({}) + sides.owner.counter(0) == kRounds; });
  });
  for (std::uint64_t round = 0; round < kRounds; ++round) {
    ASSERT_EQ(sides.holder.post({{0, 0, 100 << 10}}), Result::ok);
    Channel::Completion completion;
    sleep_until(sides.holder.channel, [&] { return sides.holder.channel.poll({&completion, 1}) == 1; });
    EXPECT_FALSE(completion.fault);
  }
  owner.get();
  auto revoker = std::async(std::launch::async, [&] { sides.owner.endpoint.revoke(sides.owner.ticket).wait(); });
  sleep_until(sides.holder.channel, [&] { return sides.holder.channel.error(sides.holder.target).has_value(); });
  revoker.get();
  repeat_until([&] {
    pollfd idle{.fd = sides.holder.channel.arm(), .events = POLLIN};
    return ::poll(&idle, 1, 20) == 0;
  });
}

TEST_P(AnyChannel, ATargetOutlivesAControlConnectionAndIsStillFenced) {
  BothSides sides = connect();
  PeerState& peer = *peer_of(sides.holder.remote).state();
  {
    const std::scoped_lock lock(peer.mutex());
    PeerParts::of(peer).pairing().reconnect(kNever);
  }
  EXPECT_FALSE(sides.write({{0, 0, 8}}));
  repeat_until([&] { return sides.holder.endpoint.stats().reconnects > 0; });
  EXPECT_FALSE(sides.write({{8, 8, 8}}));
  EXPECT_EQ(sides.owner.counter(0), 2);
  EXPECT_TRUE(sides.has({{0, 0, 16}}));
  sides.owner.endpoint.revoke(sides.owner.ticket).wait();
  EXPECT_EQ(sides.holder.await_failure(), Fault::access_denied);
}

TEST_P(AnyChannel, AnEndpointWritesToItself) {
  OwnerSide side(options_of_side("owner", {GetParam()}));
  const Channel::Block block{0, 8, 8};
  words_of(side.memory)[0] = 42;
  const Channel::Write write{
      side.channel.add_source(side.memory),
      side.channel.add_target(side.endpoint.open(side.ticket), side.endpoint.open(side.counters_ticket)),
      {&block, 1},
      3,
      1};
  ASSERT_EQ(side.channel.post(write), Result::ok);
  Channel::Completion completion;
  repeat_until([&] { return side.channel.poll({&completion, 1}) == 1; });
  EXPECT_FALSE(completion.fault);
  EXPECT_EQ(side.counter(3), 1);
  EXPECT_EQ(words_of(side.memory)[1], 42);
}

}  // namespace
}  // namespace crossdock::testing
