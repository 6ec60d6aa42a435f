// Tests which NICs register memory and get rails: the nearest at first, and the others only when they are needed.

#include <sys/eventfd.h>

#include "engine/os/system.h"
#include "engine/rdma/gpu_piece.h"
#include "engine/rdma/key_handle.h"
#include "engine/rdma/rail_timeouts.h"
#include "tests/engine/support/two_endpoints.h"

namespace crossdock::testing {
namespace {

constexpr std::size_t kOwner = 0;
constexpr std::size_t kHolder = 1;
constexpr std::size_t kPairsInRail = 4;
/// As a GPU sees eight NICs, of which the third is on its own switch.
constexpr Distances kFromGpu = {2, 6, 0, 6, 12, 12, 12, 12};

std::size_t nics_holding(TwoEndpoints& setup, const Words& words) {
  return setup.fabric.registrations_of(os::address_of(words.data()));
}

/// Moves bytes both ways one-sidedly, and returns the NICs of the holder that have written.
std::string nics_that_carry(TwoEndpoints& setup) {
  const Stats before = setup.holder.stats();
  for (const Action action : {Action::write, Action::read}) EXPECT_EQ(setup.move(action).path(), "one-sided");
  std::string names;
  for (const auto& [name, traffic] : setup.holder.stats().rdma_ports) {
    const auto earlier = before.rdma_ports.find(name);
    if (traffic.bytes_written > (earlier == before.rdma_ports.end() ? 0 : earlier->second.bytes_written)) names += name;
  }
  return names;
}

TEST(Spares, OnlyTheNearestNicRegistersAndConnectsUntilItIsCut) {
  TwoEndpoints setup({.largest_region = 512 << 10, .nics = 8, .distances = kFromGpu});
  EXPECT_EQ(nics_that_carry(setup), "nic2");
  EXPECT_EQ(std::pair(nics_holding(setup, setup.ours), nics_holding(setup, setup.theirs)), std::pair(1UL, 1UL));

  setup.fabric.set_link_down(2, true);
  EXPECT_EQ(nics_that_carry(setup), "nic0");
  EXPECT_EQ(std::pair(nics_holding(setup, setup.ours), nics_holding(setup, setup.theirs)), std::pair(2UL, 2UL));

  for (const std::size_t nic : {0U, 1U, 3U, 4U, 5U, 6U}) setup.fabric.set_link_down(nic, true);
  EXPECT_EQ(nics_that_carry(setup), "nic7");
  setup.fabric.set_link_down(2, false);
  EXPECT_TRUE(eventually([&] { return nics_that_carry(setup) == "nic2"; }));
}

TEST(Spares, WhereTheTwoNearestNicsCannotTalkAMatchingPairCarries) {
  TwoEndpoints setup({.nics = 4, .distances = {6, 6, 6, 0}, .later_distances = {{0, 6, 6, 2}}, .rail_only = true});
  EXPECT_EQ(nics_that_carry(setup), "nic3");
  EXPECT_TRUE(setup.explain_has("down from nic0 to nic3"));
  EXPECT_EQ(setup.holder.stats().failovers, 0);
}

TEST(Spares, ANicThatRefusesMemoryLeavesItOneSided) {
  for (const Distances& distances : {Distances{}, Distances{0, 6}}) {
    TwoEndpoints setup({.distances = distances, .refusing = nic_bit(0)}, {}, {FaultyFabric::kTransport, "tcp"});
    EXPECT_EQ(nics_that_carry(setup), "nic1");
    setup.fabric.set_link_down(1, true);
    EXPECT_EQ(setup.move().transport(), "tcp");
    setup.fabric.set_link_down(1, false);
    EXPECT_TRUE(eventually([&] { return setup.move().transport() == FaultyFabric::kTransport; }));
  }
}

TEST(Spares, ASpareThatRefusesMemoryIsPassedOver) {
  TwoEndpoints setup({.nics = 3, .distances = {0, 2, 6}, .refusing = nic_bit(1)});
  EXPECT_EQ(nics_that_carry(setup), "nic0");
  setup.fabric.set_link_down(0, true);
  EXPECT_EQ(nics_that_carry(setup), "nic2");
}

TEST(Spares, EveryBufferOfATicketGetsKeysForTheSpare) {
  TwoEndpoints setup({.distances = {0, 6}});
  std::vector<Words> parts(4, Words(setup.ours.size() / 4));
  std::vector<Span> spans;
  for (Words& part : parts) spans.push_back(setup.owner.register_memory(memory_of(part)));
  const Remote all = setup.holder.open(setup.owner.export_span(Span::join(spans)));
  for (const bool is_cut : {false, true}) {
    setup.fabric.set_link_down(0, is_cut);
    std::iota(setup.ours.begin(), setup.ours.end(), is_cut ? 7 : 1);
    setup.holder.write(setup.local, all).wait();
    Words arrived;
    for (const Words& part : parts) arrived.insert(arrived.end(), part.begin(), part.end());
    EXPECT_TRUE(arrived == setup.ours);
    for (const Words& part : parts) EXPECT_EQ(nics_holding(setup, part), is_cut ? 2 : 1);
  }
}

TEST(Spares, APortThatComesUpLaterTakesItsTraffic) {
  for (const std::array<NicMask, 2> late : {std::array<NicMask, 2>{1, 0}, {0, 1}}) {
    TwoEndpoints setup({.distances = {0, 6}, .late = late}, {}, {FaultyFabric::kTransport}, 2s);
    setup.move();
    EXPECT_FALSE(setup.explain_has("from nic0 to nic0"));
    setup.fabric.bring_up_late_nics();
    EXPECT_TRUE(eventually([&] { return setup.move().done() && setup.explain_has("up from nic0 to nic0"); }));
    EXPECT_EQ(nics_that_carry(setup), "nic0");
  }
}

TEST(Spares, ARailWithNoOtherBesideItWaitsLonger) {
  for (const auto& [distances, retry] : {std::pair(Distances{}, 1875ms), std::pair(Distances{0, 6}, 3750ms)}) {
    TwoEndpoints setup({.distances = distances});
    setup.move();
    EXPECT_EQ(setup.fabric.usage_of(kHolder).longest_retry_timeout, retry);
  }
  const auto stall_alone = [](const char* timeout) {
    return RailTimeouts(Settings::from_environment({{"timeout", timeout}, {"rdma_stall_timeout", "4"}}), true).stall;
  };
  EXPECT_EQ((std::array{stall_alone("6"), stall_alone("10"), stall_alone("60")}),
            (std::array<Duration, 3>{4s, 5s, 8s}));
}

TEST(Spares, ARailFailsInTimeForTheTimeoutThatTheEndpointWasGiven) {
  TwoEndpoints setup({}, {}, {FaultyFabric::kTransport}, 8s);
  setup.move();
  EXPECT_EQ(setup.fabric.usage_of(kHolder).longest_retry_timeout, 1500ms);
  EXPECT_EQ(setup.holder.timeout(), 8s);
}

/// Writes with no signal, so that only rails make queue pairs.
void write_plainly(Endpoint& holder, const Span& local, const Remote& remote) { holder.write(local, remote).wait(); }

TEST(RailCounts, AnIdleRailClosesAtBothEndsAndOpensAgain) {
  TwoEndpoints setup({.distances = {0, 6}}, {}, {FaultyFabric::kTransport}, 1s);
  const auto queue_pairs = [&] {
    return setup.fabric.usage_of(kOwner).queue_pairs + setup.fabric.usage_of(kHolder).queue_pairs;
  };
  write_plainly(setup.holder, setup.local, setup.remote);
  EXPECT_EQ(queue_pairs(), 2 * kPairsInRail);
  EXPECT_TRUE(eventually([&] { return queue_pairs() == 0; }));
  EXPECT_EQ(setup.move().path(), "one-sided");
  EXPECT_EQ(setup.holder.stats().failovers, 0);
}

TEST(RailCounts, EachPeerTakesOneRailAndNoDescriptor) {
  constexpr std::size_t kPeers = 12;
  const std::uint64_t workers = Settings::from_environment().threads;
  FaultyFabric fabric({.nics = 8, .distances = kFromGpu});
  const EndpointOptions options{.listen = "127.0.0.1", .transports = {{FaultyFabric::kTransport}}};
  Endpoint hub(options);
  const Region hubs = hub.allocate(1 << 20);
  Words few(8);
  std::deque<Endpoint> peers;
  std::vector<Remote> remotes;
  while (peers.size() < kPeers) {
    Endpoint& peer = peers.emplace_back(options);
    const Region peers_own = peer.allocate(hubs.nbytes());
    const Remote& there = remotes.emplace_back(hub.open(peer.export_span(peers_own)));
    hub.write(hub.borrow(memory_of(few)), there.slice(0, 64)).wait();
    write_plainly(hub, hubs, there);
    write_plainly(peer, peers_own, remotes.emplace_back(peer.open(hub.export_span(hubs))));
  }
  const FaultyFabric::Usage usage = fabric.usage_of(0);
  EXPECT_EQ(usage.queue_pairs, 2 * kPeers * kPairsInRail);  // One rail is the hub's, and the hub serves the other.
  EXPECT_EQ(usage.descriptors, std::min<std::uint64_t>(workers, kPeers));
}

TEST(DataDirect, AReadIsFlushedBeforeItCompletes) {
  for (const unsigned depth : {8U, 256U}) {
    TwoEndpoints setup({.depth = depth, .data_direct = true});
    for (const Action action : {Action::read, Action::write, Action::read})
      EXPECT_EQ(setup.move(action).path(), "one-sided");
  }
}

/// Records what it is asked to register.
struct RecordingNic final : Nic {
  std::uint64_t largest_region() const override { return -1ULL; }
  std::unique_ptr<MemoryRegion> register_memory(const MemoryRequest& request) override {
    requests.push_back(request);
    return std::make_unique<MemoryRegion>();
  }
  std::unique_ptr<QueuePairs> create_queue_pairs(const QueueOptions& /*options*/) override { return nullptr; }

  std::vector<MemoryRequest> requests;
};

TEST(DataDirect, NicsShareOneDmaBufForEachMappingAndThePcieOneGoesOnlyWithDataDirect) {
  for (const bool gpu_has_pcie_mapping : {true, false}) {
    std::map<int, Gpu::DmaBufMapping> exported;
    unsigned calls = 0;
    GpuPiece piece({.address = (1 << 20) + 8, .size = 16},
                   [&](std::uint64_t address, std::uint64_t, Gpu::DmaBufMapping mapping) {
                     ++calls;
                     EXPECT_EQ(address, 1 << 20);
                     if (mapping == Gpu::DmaBufMapping::pcie && !gpu_has_pcie_mapping)
                       throw std::runtime_error("not supported");
                     return exported.emplace(eventfd(0, EFD_CLOEXEC), mapping).first->first;
                   });
    RecordingNic nic;
    for (const bool data_direct : {true, false, true, false}) {
      piece.register_with(nic, data_direct);
      EXPECT_EQ(nic.requests.back().data_direct, data_direct && gpu_has_pcie_mapping);
      EXPECT_EQ(nic.requests.back().data_direct, exported.at(nic.requests.back().dma_buf) == Gpu::DmaBufMapping::pcie);
      EXPECT_EQ(nic.requests.back().dma_buf_offset, 8);
    }
    EXPECT_EQ(calls, 2);
  }
}

TEST(KeyHandles, KeysThatDoNotFitTheirBufferAreRefused) {
  const auto handle_with = [](std::vector<MemoryKey> given) {
    const Keys keys(4096, 3 << 20, 20, 2, {});
    keys.add(1, std::move(given));
    return KeyHandle::encode(keys, 0, {{"a"}, {"b"}});
  };
  const auto read = [](std::string_view bytes) {
    Reader in(bytes);
    return KeyHandle::read(in).keys;
  };
  const std::string good = handle_with({7, 8, 9ULL << 40});
  EXPECT_EQ(read(good)->find(4096 + (2 << 20), 1).key, 9ULL << 40);
  for (const std::size_t nic : {0U, 2U}) EXPECT_THROW(read(good)->find(4096, nic), Malformed);
  EXPECT_THROW(read(handle_with({7, 8})), Malformed);
  for (std::size_t length = 0; length < good.size(); ++length) EXPECT_THROW(read(good.substr(0, length)), Malformed);
}

}  // namespace
}  // namespace crossdock::testing
