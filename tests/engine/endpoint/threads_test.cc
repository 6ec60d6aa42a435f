// Many threads on one endpoint. These tests check results, and give ThreadSanitizer and the lock order's assertions
// something to watch.

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <future>
#include <thread>

#include "crossdock/endpoint.h"
#include "engine/os/clock.h"

namespace crossdock {
namespace {

class Threads : public ::testing::TestWithParam<const char*> {
 protected:
  static constexpr std::size_t kPeers = 3;
  static constexpr std::uint64_t kSmall = 64;
  static constexpr std::uint64_t kLarge = 256 << 10;

  Threads() {
    while (owners.size() < kPeers) owners.emplace_back(options());
  }

  static EndpointOptions options() { return {.listen = "127.0.0.1", .transports = {{GetParam()}}}; }

  static std::span<char> bytes_of(const Region& region) {
    return {static_cast<char*>(region.memory().data), region.nbytes()};
  }

  /// Runs the function for each peer, all at once.
  template <class Function>
  static std::vector<std::jthread> for_each_peer(Function function) {
    std::vector<std::jthread> threads;
    for (std::size_t peer = 0; peer < kPeers; ++peer) threads.emplace_back(function, peer);
    return threads;
  }

  /// Posts until the post is refused because something was closed. Returns how many transfers succeeded.
  template <class Post>
  static std::uint64_t post_until_closed(std::atomic<std::size_t>& running, const Post& post) {
    for (std::uint64_t succeeded = 0;;) {
      try {
        post(succeeded % 2 == 0 ? kSmall : kLarge).wait();
        if (++succeeded == 4) ++running;
      } catch (const std::invalid_argument&) {
        return succeeded;
      } catch (const Error& error) {
        EXPECT_EQ(error.fault(), Fault::cancelled) << error.what();
      }
    }
  }

  std::deque<Endpoint> owners;
  Endpoint holder{options()};
};

TEST_P(Threads, EveryKindOfTransferToSeveralPeersIsRightAndCounted) {
  constexpr std::uint64_t kRounds = 40;
  const Region counter = owners[0].allocate(8);
  const Remote shared_word = holder.open(owners[0].export_span(counter));
  for_each_peer([&](std::size_t peer) {
    const Region out = holder.allocate(kLarge);
    const Region back = holder.allocate(kLarge);
    const Region theirs = owners[peer].allocate(kLarge);
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      const std::string ticket = owners[peer].export_span(theirs);
      const Remote remote = holder.open(ticket);
      const std::uint64_t nbytes = round % 4 == 0 ? kLarge : kSmall;
      std::memset(bytes_of(out).data(), static_cast<int>(round + peer), nbytes);
      const Transfer write = holder.write(out.slice(0, nbytes), remote.slice(0, nbytes));
      // The notification goes to another peer than the write that it follows.
      holder.notify(peer_of(shared_word), "done", {&write, 1}).wait();
      holder.read(remote.slice(0, nbytes), back.slice(0, nbytes)).wait();
      ASSERT_EQ(std::memcmp(bytes_of(out).data(), bytes_of(back).data(), nbytes), 0);
      holder.fetch_add(shared_word, 1).wait();
      owners[peer].revoke(ticket).wait();
      remote.close();
      const Stats::Transfers counts = holder.stats().transfers;
      ASSERT_EQ(counts.started, counts.succeeded + counts.active);
      ASSERT_LE(counts.active, 2 * kPeers);
    }
  });
  EXPECT_EQ(owners[0].wait_signal(counter, 0, 0s), kPeers * kRounds);
  EXPECT_EQ(owners[0].notifications().size(), kPeers * kRounds);
  EXPECT_EQ(holder.stats().transfers.succeeded, 4 * kPeers * kRounds);
}

TEST_P(Threads, NothingArrivesInARegionOnceItIsClosed) {
  std::vector<Remote> remotes;
  for (Endpoint& owner : owners) {
    const Region ones = owner.allocate(kLarge);
    std::ranges::fill(bytes_of(ones), 1);
    remotes.push_back(holder.open(owner.export_span(ones)));
  }
  for (int round = 0; round < 10; ++round) {
    std::vector<char> memory(kPeers * kLarge);
    const Region region = holder.register_memory({.data = memory.data(), .nbytes = memory.size()});
    std::atomic<std::size_t> running = 0;
    auto threads = for_each_peer([&](std::size_t peer) {
      post_until_closed(running, [&](std::uint64_t nbytes) {
        return holder.read(remotes[peer].slice(0, nbytes), region.slice(peer * kLarge, peer * kLarge + nbytes));
      });
    });
    while (running < kPeers) std::this_thread::yield();
    region.close();
    std::ranges::fill(memory, 0);
    threads.clear();
    ASSERT_EQ(std::ranges::count(memory, 0), memory.size());
  }
}

TEST_P(Threads, ClosingTheEndpointEndsEveryThreadsTransfers) {
  std::atomic<std::size_t> running = 0;
  std::atomic<std::uint64_t> succeeded = 0;
  auto threads = for_each_peer([&](std::size_t peer) {
    const Region source = holder.allocate(kLarge);
    const Remote remote = holder.open(owners[peer].export_span(owners[peer].allocate(kLarge)));
    succeeded += post_until_closed(
        running, [&](std::uint64_t nbytes) { return holder.write(source.slice(0, nbytes), remote.slice(0, nbytes)); });
  });
  while (running < kPeers) std::this_thread::yield();
  holder.close();
  EXPECT_EQ(holder.stats().transfers.active, 0);
  threads.clear();
  EXPECT_EQ(holder.stats().transfers.succeeded, succeeded);
}

TEST_P(Threads, AWatcherThatIsSlowHoldsUpNoTransferToTheSamePeer) {
  struct SlowWatcher final : Watcher {
    void ended() noexcept override {
      entered.set_value();
      may_return.get_future().wait();
    }
    std::promise<void> entered;
    std::promise<void> may_return;
  };
  const Remote remote = holder.open(owners[0].export_span(owners[0].allocate(kSmall)));
  const Region source = holder.allocate(kSmall);
  // Once the peer's queue is full, the next notification waits for ever. Only cancelling ends it, on the thread that
  // cancels.
  const Peer peer = peer_of(remote);
  while (holder.notify(peer, std::string(1 << 20, 'x')).wait_for(20s) && holder.stats().transfers.failed == 0) continue;
  const Transfer stuck = holder.notify_until_delivered(peer, std::string(1 << 20, 'x'));
  const auto watcher = std::make_shared<SlowWatcher>();
  stuck.watch(watcher);
  const std::jthread canceller([&] { stuck.request_cancel(); });
  watcher->entered.get_future().wait();

  auto other = std::async(std::launch::async, [&] { holder.write(source, remote).wait(); });
  EXPECT_EQ(other.wait_for(20s), std::future_status::ready);
  watcher->may_return.set_value();
}

TEST_P(Threads, ALongChainOfNotificationsFailsWithoutDeepRecursion) {
  const std::array peers = {peer_of(holder.open(owners[0].export_named({}))),
                            peer_of(holder.open(owners[1].export_named({})))};
  while (holder.notify(peers[0], std::string(1 << 20, 'x')).wait_for(20s) && holder.stats().transfers.failed == 0)
    continue;
  const Transfer first = holder.notify_until_delivered(peers[0], std::string(1 << 20, 'x'));
  Transfer last = first;
  for (std::size_t link = 0; link < 20'000; ++link) last = holder.notify(peers[link % 2], "", {&last, 1});
  first.cancel();
  ASSERT_TRUE(last.wait_for(60s));
  EXPECT_EQ(last.error()->fault(), Fault::cancelled);
  EXPECT_LT(std::strlen(last.error()->what()), 1000);
}

INSTANTIATE_TEST_SUITE_P(OnEach, Threads, ::testing::Values("shm", "tcp"));

}  // namespace

}  // namespace crossdock
