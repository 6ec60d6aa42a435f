// Dispatch and combine between nodes, over NICs that delay, reorder and fail.

#include "engine/ep/protocol/far_message.h"
#include "engine/ep/proxy.h"
#include "tests/engine/ep/ranks.h"
#include "tests/engine/support/two_endpoints.h"

namespace crossdock::ep {
namespace {

using testing::eventually;
using testing::FaultyFabric;

std::vector<std::string> only_nic() { return {FaultyFabric::kTransport}; }
std::vector<std::string> shm_and_nic() { return {"shm", FaultyFabric::kTransport}; }

/// Ranks 0 and 1 map each other, and NICs carry all else.
TestGroup three_nodes_on_nics(bool mask_failures) {
  return {
      .nodes = {0, 0, 1, 2}, .transports = {shm_and_nic(), shm_and_nic(), only_nic()}, .mask_failures = mask_failures};
}

TEST(ExpertNodes, SixteenRanksInFourNodesSendOneMessageForEachOtherNodeInEachStep) {
  Ranks ranks({.nodes = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3}, .transports = {{"shm"}}, .top_k = 8});
  ranks.run_pairs(3);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    EXPECT_EQ(ranks[0].info().nodes[rank], rank / 4);
    EXPECT_EQ(ranks[rank].info().proxy.messages, 3 * 4 * 3);
  }
}

TEST(ExpertNodes, SixteenRanksInFourNodesStreamThroughSmallBuffers) {
  Ranks ranks({.nodes = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3},
               .transports = {{"shm"}},
               .max_tokens = 21,
               .top_k = 8,
               .buffer_bytes = 0});
  ranks.run_pairs(1);
  EXPECT_GT(ranks[0].info().proxy.messages, 4 * 3 * BufferLayout::kStreamedChunks);
}

TEST(ExpertNodes, ACombineLeavesBeforeItsSecondHalf) {
  for (const std::vector<int>& nodes : {std::vector{0, 1}, std::vector{0, 0, 1, 1}}) {
    const Ranks ranks({.nodes = nodes, .transports = {{"shm"}}});
    std::vector<Round> rounds;
    for (std::size_t rank = 0; rank < nodes.size(); ++rank) rounds.push_back(ranks.round(rank, 0, true));
    on_ranks(nodes.size(), [&](std::size_t rank, const AllGather&) {
      rounds[rank].send_tokens();
      rounds[rank].receive_tokens_and_send_results();
    });
    // Each rank gets its sums although the later ranks have yet to begin their second halves.
    for (Round& round : rounds) round.receive_sums();
  }
}

TEST(ExpertNodes, AStreamGoesOnOverNicsThatReorderDelayAndFail) {
  using enum FaultyFabric::Failure;
  for (const std::optional<std::string>& relay : {std::optional<std::string>(), std::optional<std::string>("host")}) {
    FaultyFabric fabric({.seed = 5, .max_delay = 100us});
    TestGroup spec = three_nodes_on_nics(false);
    spec.max_tokens = 30;
    spec.buffer_bytes = 0;
    spec.relay = relay;
    Ranks ranks(spec);
    const std::int64_t targets = ranks.total(&ProxyStats::nic_targets);
    for (const FaultyFabric::Failure failure : {half_done, unacknowledged}) {
      ASSERT_TRUE(eventually([&] {
        ranks.run_pairs(1, true);
        return ranks.total(&ProxyStats::nic_targets) == targets;
      }));
      const std::int64_t failovers = ranks.total(&ProxyStats::failovers);
      fabric.fail_at(90, failure);
      ASSERT_TRUE(eventually([&] {
        ranks.run_pairs(1, true);
        return ranks.total(&ProxyStats::failovers) > failovers;
      }));
    }
  }
}

class ExpertsOnNics : public ::testing::TestWithParam<bool> {};

TEST_P(ExpertsOnNics, AStepSendsNoControlMessage) {
  const FaultyFabric fabric({.seed = 1, .max_delay = 300us});
  Ranks ranks(three_nodes_on_nics(GetParam()));
  const auto transfers = [&] { return static_cast<std::int64_t>(ranks[2].stats().transfers.started); };
  const std::int64_t heartbeats_before = ranks[2].info().proxy.heartbeats;
  const std::int64_t transfers_before = transfers();
  ranks.run_pairs(10);
  const std::int64_t started = transfers() - transfers_before;
  const ProxyStats after = ranks[2].info().proxy;
  // A machine that stalls causes heartbeats. One may have been counted before the first look, and started after it.
  EXPECT_LE(started, after.heartbeats - heartbeats_before + 1);
  EXPECT_GE(after.messages, 10 * 4 * 2);
  EXPECT_EQ(after.nic_targets, 3);
}

TEST_P(ExpertsOnNics, AWriteThatFailsIsSentAgainAndTheNicIsTakenUpAgain) {
  using enum FaultyFabric::Failure;
  FaultyFabric fabric({.seed = 2});
  Ranks ranks(three_nodes_on_nics(GetParam()));
  const std::int64_t targets = ranks.total(&ProxyStats::nic_targets);
  std::uint64_t position = 0;
  for (const FaultyFabric::Failure failure : {lost, half_done, unacknowledged, delayed}) {
    // The early writes of a pair of rounds carry tokens, and the later ones sums.
    for (const std::uint64_t start : {0U, 20U}) {
      const std::int64_t failovers = ranks.total(&ProxyStats::failovers);
      fabric.fail_at(start + position++, failure);
      ASSERT_TRUE(eventually([&] {
        ranks.run_pairs(1);
        fabric.deliver_delayed_writes();
        return ranks.total(&ProxyStats::failovers) > failovers && ranks.total(&ProxyStats::nic_targets) == targets;
      }));
    }
  }
}

TEST_P(ExpertsOnNics, TheStepsGoOnWhenEitherNicDies) {
  FaultyFabric fabric({.seed = 3});
  for (const std::size_t nic : {0U, 1U}) {
    Ranks ranks(three_nodes_on_nics(GetParam()));
    const std::int64_t targets = ranks.total(&ProxyStats::nic_targets);
    fabric.set_link_down(nic, true);
    ranks.run_pairs(2);
    EXPECT_GT(ranks.total(&ProxyStats::failovers), 0);
    EXPECT_TRUE(eventually([&] {
      ranks.run_pairs(1);
      return ranks.total(&ProxyStats::nic_targets) == targets;
    }));
    fabric.set_link_down(nic, false);
  }
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutMasks, ExpertsOnNics, ::testing::Bool());

TEST(ExpertNodes, AWriteThatStallsIsSentAgainBeforeTheTimeout) {
  FaultyFabric fabric({});
  Ranks ranks({.nodes = {0, 1}, .transports = {only_nic()}, .timeout = 12s});
  fabric.stall_next();
  ranks.run_pairs(2);
  EXPECT_GT(ranks.total(&ProxyStats::failovers), 0);
}

/// Two proxies with no stages, so that a test can give the commands, and read the flags.
class ExpertFlags : public ::testing::TestWithParam<bool> {
 protected:
  ExpertFlags() {
    const TestGroup spec{.nodes = {0, 1}, .transports = {only_nic()}, .mask_failures = GetParam()};
    on_ranks(2, [&](std::size_t rank, const AllGather& all_gather) {
      members_[rank].emplace(endpoints_[rank], spec.options_of(rank), all_gather, [] {}, std::nullopt);
      proxies_[rank].emplace(*endpoints_[rank], *members_[rank]);
    });
    state_ = members_[0]->initial_state();
    state_->channel.queue.producers = &state_->channel.producers;
  }

  /// Has rank 0 send a header that raises its first flag, and waits for that.
  void send(u64 flag) {
    const FarMessage message{.receiver = 1, .window = flag, .nbytes = sizeof(MessageHeader)};
    ASSERT_TRUE(put_message(*state_, message, [&] { proxies_[0]->wake(); }));
    proxies_[0]->wake();
    EXPECT_TRUE(eventually([&] { return received_flag() >= flag; }));
  }
  /// Returns the flag once the sender has nothing left to send.
  u64 final_flag() {
    proxies_[0]->finish([] {});
    return received_flag();
  }

  FaultyFabric fabric_{{}};

 private:
  u64 received_flag() const { return device::load_acquire(members_[1]->own_mailbox().arrived); }

  std::unique_ptr<RankState> state_;
  std::array<std::optional<Endpoint>, 2> endpoints_;
  std::array<std::optional<Membership>, 2> members_;
  std::array<std::optional<Proxy>, 2> proxies_;
};

TEST_P(ExpertFlags, AFlagRisesOnceAlthoughItsWriteIsReportedAsFailed) {
  fabric_.fail_at(0, FaultyFabric::Failure::unacknowledged);
  send(5);
  EXPECT_TRUE(fabric_.has_failed());
  EXPECT_EQ(final_flag(), 5);
}

TEST_P(ExpertFlags, AFlagMayRiseByMoreThanOneWriteCanAdd) {
  send(200'001);
  EXPECT_EQ(final_flag(), 200'001);
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutMasks, ExpertFlags, ::testing::Bool());

// On a NIC that reorders, later puts could otherwise raise the flag past a put whose bytes were lost.
TEST(FarMessages, OnlyThePutThatCompletesAFlagCarriesBytes) {
  constexpr u64 kCommands = 8;
  std::array<u64, kCommands * device::CommandQueue::kCommandWords> words{};
  device::protocol::HostWords host{};
  const auto state = std::make_unique<RankState>();
  device::protocol::State& channel = state->channel;
  channel.peer_count = 1;
  channel.source_bytes = 64;
  channel.host = &host;
  channel.queue = {words.data(), &host.taken, &channel.producers, kCommands};
  channel.peers[0] = {.nbytes = 64, .signal_count = 1};

  ASSERT_TRUE(put_message(*state, {.window = 140'000, .nbytes = 64}, [] {}));
  ASSERT_TRUE(put_message(*state, {.window = 140'002, .nbytes = 32}, [] {}));
  std::vector<std::pair<u64, u64>> adds_and_bytes;
  for (device::Command command; device::pop(channel.queue, command);)
    adds_and_bytes.emplace_back(command.add, command.nbytes);
  EXPECT_EQ(adds_and_bytes, (std::vector<std::pair<u64, u64>>{{65'535, 0}, {65'535, 0}, {8'930, 64}, {2, 32}}));
}

}  // namespace
}  // namespace crossdock::ep
