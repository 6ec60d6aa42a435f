// The two ends of a target's queue pair, against a NIC and a peer that the test plays.

#include "benchmarks/instant_nic.h"
#include "engine/channel/nic_receiver.h"
#include "engine/channel/nic_sender.h"
#include "engine/os/system.h"
#include "tests/engine/support/channel_ends.h"

namespace crossdock::testing {
namespace {

/// It describes each chain that is posted, and completes what the test has put in `pending`.
struct ScriptedQueuePair final : QueuePairs {
  QueueLimits limits() const override { return {1024, 1, 0, 1 << 30}; }
  std::string address() const override { return {}; }
  void connect(std::string_view /*address*/) override {}
  int arm() override { return -1; }

  void post(unsigned /*queue*/, std::span<const WorkRequest> chain, std::span<const Sge> sges,
            std::optional<std::uint32_t> immediate) override {
    std::string& text = chains.emplace_back();
    for (const WorkRequest& request : chain) {
      if (request.sge_count == 0) continue;
      text += fmt::format("{} {} at {}; ", request.is_read ? "read" : "write", sges.front().length, request.address);
      sges = sges.subspan(1);
    }
    if (immediate) text += fmt::format("immediate {:x}", *immediate);
  }
  std::size_t poll(std::span<Completion> out) override {
    std::ranges::copy(pending, out.begin());
    return std::exchange(pending, {}).size();
  }

  std::vector<std::string> take_chains() { return std::exchange(chains, {}); }
  void receive(std::uint32_t immediate) {
    pending.push_back({.kind = Completion::Kind::received, .immediate = immediate});
  }

  std::vector<std::string> chains;
  std::vector<Completion> pending;
};

using Chains = std::vector<std::string>;

class ScriptedSender {
  Endpoint endpoint_{{.listen = "127.0.0.1", .transports = {{"tcp"}}}};
  NicSet nics_{peer_of(endpoint_.open(endpoint_.export_named({}))).state()->context(),
               {{std::make_shared<instant::InstantNic>(), {"nic0"}, 1}},
               nullptr};

  static KeyTable one_key() {
    const Keys keys(0, 1 << 20, 20, 1, {});
    keys.add(0, {7});
    return {keys, 0, 0, keys.size};
  }
  static std::shared_ptr<NicSender::Scratch> make_scratch() {
    auto scratch = std::make_shared<NicSender::Scratch>();
    scratch->region = std::make_unique<MemoryRegion>();
    return scratch;
  }

 public:
  explicit ScriptedSender(bool flush)
      : sender({nics_, 0, std::unique_ptr<QueuePairs>(&nic), one_key(), 1 << 20, flush ? make_scratch() : nullptr}, {},
               kPatience) {
    sender.set_source({}, one_key());
    ended.reserve(ChannelOptions{}.depth);
  }

  void post(const Channel::Block& block, std::uint32_t add) {
    ASSERT_EQ(sender.post({.blocks = {&block, 1}, .counter = 2, .add = add}), Channel::PostResult::ok);
  }
  Chains progress() {
    sender.progress(ended);
    return nic.take_chains();
  }

  ScriptedQueuePair& nic = *new ScriptedQueuePair;
  NicSender sender;
  ChannelCompletions ended;
};

TEST(NicEnds, UncountedWritesShareAChainWithTheCountedOneThatFollows) {
  ScriptedSender scripted(false);
  scripted.post({0, 100, 8}, 0);
  scripted.post({0, 200, 9}, 5);
  EXPECT_EQ(scripted.progress(), Chains{"write 8 at 100; write 9 at 200; immediate 20005"});
  scripted.nic.pending.emplace_back();
  scripted.progress();
  EXPECT_EQ(scripted.ended.size(), 1) << "the counted write ends only with the owner's acknowledgement";
  scripted.nic.receive(1);
  scripted.progress();
  EXPECT_EQ(scripted.ended.size(), 2);
}

TEST(NicEnds, WhereBytesNeedAFlushTheImmediateWaitsUntilTheyHaveBeenReadBack) {
  ScriptedSender scripted(true);
  scripted.post({0, 100, 8}, 5);
  scripted.post({0, 200, 9}, 0);
  EXPECT_EQ(scripted.progress(), Chains{"write 8 at 100; read 1 at 107; write 9 at 200; read 1 at 208; "});
  EXPECT_EQ(scripted.progress(), Chains{});
  scripted.nic.pending.emplace_back();
  EXPECT_EQ(scripted.progress(), Chains{"immediate 20005"});
  EXPECT_TRUE(scripted.ended.empty());
  scripted.nic.receive(1);
  EXPECT_EQ(scripted.progress(), Chains{});
  EXPECT_EQ(scripted.ended.size(), 2);
}

TEST(NicEnds, NoMoreImmediatesAreSentThanTheOwnerHasReceivesFor) {
  ScriptedSender scripted(false);
  for (unsigned count = 0; count < kCountWindow + 9; ++count) scripted.post({0, 0, 8}, 1);
  EXPECT_EQ(scripted.progress().size(), kCountWindow);
  scripted.nic.receive(4);
  EXPECT_EQ(scripted.progress().size(), 4);
  scripted.nic.receive(kCountWindow + 5);
  EXPECT_THROW(scripted.progress(), Malformed);
}

TEST(NicEnds, AnImmediateThatNamesNoCounterRaisesNothing) {
  std::array<std::uint64_t, 3> words{};
  auto& nic = *new ScriptedQueuePair;
  NicReceiver receiver{std::unique_ptr<QueuePairs>(&nic), {words.data(), 2}};
  nic.receive(0x10003);
  nic.receive(0x00001);
  receiver.progress();
  EXPECT_EQ(nic.take_chains(), Chains{"immediate 2"});
  nic.receive(0x20001);
  EXPECT_THROW(receiver.progress(), Malformed);
  EXPECT_EQ(words, (std::array<std::uint64_t, 3>{1, 3, 0}));
}

}  // namespace
}  // namespace crossdock::testing
