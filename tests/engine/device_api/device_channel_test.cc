// The calls of device.h, made by the CPU's threads, on every transport. tests/device/ has real processes and GPUs.

#include "crossdock/device_channel.h"

#include <barrier>
#include <future>

#include "tests/engine/support/channel_ends.h"
#include "tests/engine/support/faulty_fabric.h"

namespace crossdock::testing {
namespace {

using device::u64;
constexpr device::Thread kOneThread;

struct DeviceSide {
  static constexpr u64 kBytes = 1 << 18;

  DeviceSide(const std::string& name, const std::string& transport, const DeviceChannelOptions& options)
      : endpoint(options_of_side(name, {transport})), channel(endpoint, buffer, options) {}

  char* bytes() const { return static_cast<char*>(buffer.memory().data); }

  Endpoint endpoint;
  Region buffer = endpoint.allocate(kBytes);
  std::string ticket = endpoint.export_span(buffer);
  DeviceChannel channel;
  device::Handle handle = channel.handle();
};

struct DevicePair {
  explicit DevicePair(const std::string& transport, bool force_proxy = false, const DeviceChannelOptions& options = {})
      : owner("owner", transport, {.signals = 4}), holder("holder", transport, options) {
    holder.channel.add_peer(owner.ticket, owner.channel.signals_ticket(), force_proxy);
    std::uint64_t next = 0;
    for (std::uint64_t& word : words_of(holder.buffer)) word = next += 0x9e3779b97f4a7c15;
  }

  bool has(u64 offset, u64 nbytes) const {
    return std::memcmp(owner.bytes() + offset, holder.bytes() + offset, nbytes) == 0;
  }
  /// Whether the signal is below the value. This fails the owner's channel.
  bool signal_is_below(u64 signal, u64 value) const {
    return !device::wait(kOneThread, owner.handle, signal, value, 1);
  }

  DeviceSide owner;
  DeviceSide holder;
};

std::optional<Fault> fault_of_check(DeviceChannel& channel) {
  try {
    channel.check();
    return {};
  } catch (const Error& error) {
    return error.fault();
  }
}

/// One of two threads that act as a group.
struct HalfOfGroup {
  unsigned rank() const { return its_rank; }
  static unsigned size() { return 2; }
  bool all(bool vote) const {
    (*votes)[its_rank] = vote;
    barrier->arrive_and_wait();
    const bool result = (*votes)[0] && (*votes)[1];
    barrier->arrive_and_wait();
    return result;
  }

  unsigned its_rank;
  std::barrier<>* barrier;
  std::array<bool, 2>* votes;
};

/// The parameter is the path.
class DevicePath : public ::testing::TestWithParam<std::string> {
 protected:
  static DevicePair connect(const DeviceChannelOptions& options = {}) {
    if (GetParam() == "stores") return DevicePair("shm", false, options);
    if (GetParam() == "forced") return DevicePair("shm", true, options);
    return DevicePair(GetParam() == "nic" ? FaultyFabric::kTransport : "tcp", false, options);
  }

 private:
  FaultyFabric fabric_{{}};
};

INSTANTIATE_TEST_SUITE_P(DeviceChannels, DevicePath, ::testing::Values("stores", "forced", "transfers", "nic"),
                         [](const auto& test) { return test.param; });

TEST_P(DevicePath, ASignalVouchesForEveryEarlierPutOfItsThread) {
  constexpr u64 kThreads = 3, kRounds = 40, kShare = DeviceSide::kBytes / 4, kPiece = kShare / kRounds;
  // The ring is small, so that the threads go round it several times, and wait for room.
  DevicePair pair = connect({.queue_depth = 64});
  EXPECT_EQ(pair.holder.channel.path(0), GetParam() == "forced" ? "transfers" : GetParam());
  const device::Handle handle = pair.holder.handle;
  std::vector<std::jthread> senders;
  senders.reserve(kThreads);
  for (u64 thread = 0; thread < kThreads; ++thread) {
    senders.emplace_back([=] {
      for (u64 at = thread * kShare; at < thread * kShare + kRounds * kPiece; at += kPiece) {
        EXPECT_TRUE(device::put(kOneThread, handle, 0, at + 7, at + 7, kPiece - 7));
        EXPECT_TRUE(device::put_signal(kOneThread, handle, 0, at, at, 7, thread, 60000));
      }
    });
  }
  for (u64 round = 0; round < kRounds; ++round) {
    for (u64 thread = 0; thread < kThreads; ++thread) {
      ASSERT_TRUE(device::wait(kOneThread, pair.owner.handle, thread, (round + 1) * 60000));
      ASSERT_TRUE(pair.has(thread * kShare + round * kPiece, kPiece));
    }
  }
  senders.clear();
  pair.holder.channel.check();
  EXPECT_TRUE(pair.signal_is_below(0, kRounds * 60000 + 1));
}

TEST_P(DevicePath, AGroupSharesAPutAndMayChangeItsSourceAfterAFlush) {
  DevicePair pair = connect();
  const std::string sent(pair.holder.bytes() + 1, 100001);
  std::barrier<> barrier(2);
  std::array<bool, 2> votes{};
  const auto run = [&](unsigned rank) {
    const HalfOfGroup group{rank, &barrier, &votes};
    EXPECT_TRUE(device::put_signal(group, pair.holder.handle, 0, 1, 2, sent.size(), 3));
    EXPECT_TRUE(device::flush(group, pair.holder.handle));
    std::memset(pair.holder.bytes() + rank * DeviceSide::kBytes / 2, 0, DeviceSide::kBytes / 2);
    EXPECT_TRUE(device::wait(group, pair.owner.handle, 3, 1, 1));
    EXPECT_FALSE(device::put(group, pair.holder.handle, 1, 0, 0, 1));
  };
  std::thread other(run, 1);
  run(0);
  other.join();
  EXPECT_TRUE(std::string(pair.owner.bytes(), sent.size() + 3) == std::string(2, '\0') + sent + '\0');
  EXPECT_THROW(pair.holder.channel.check(), std::invalid_argument);
}

TEST_P(DevicePath, ARevokeFencesAThreadThatKeepsPutting) {
  DevicePair pair = connect();
  std::thread sender([&] {
    while (device::put_signal(kOneThread, pair.holder.handle, 0, 0, 0, DeviceSide::kBytes, 0)) {
      device::flush(kOneThread, pair.holder.handle);
    }
  });
  EXPECT_TRUE(device::wait(kOneThread, pair.owner.handle, 0, 3));
  EXPECT_NO_THROW(pair.owner.endpoint.revoke(pair.owner.ticket).wait());
  std::memset(pair.owner.bytes(), 0, DeviceSide::kBytes);
  sender.join();
  // A NIC's own error stands if the owner's reason comes late.
  const std::optional<Fault> fault = fault_of_check(pair.holder.channel);
  EXPECT_TRUE(fault == Fault::access_denied || (GetParam() == "nic" && fault == Fault::failed));
  pair.holder.channel.close();
  EXPECT_TRUE(std::string(pair.owner.bytes(), DeviceSide::kBytes) == std::string(DeviceSide::kBytes, '\0'));
}

TEST_P(DevicePath, APeerThatLeavesFailsNothingUntilAPutNeedsIt) {
  DevicePair pair = connect();
  const std::uint32_t itself = pair.holder.channel.add_peer(pair.holder.ticket, pair.holder.channel.signals_ticket());
  pair.owner.channel.close();
  EXPECT_FALSE(device::wait(kOneThread, pair.owner.handle, 0, 0));
  EXPECT_TRUE(device::put_signal(kOneThread, pair.holder.handle, itself, 0, 100, 100, 0));
  EXPECT_TRUE(device::wait(kOneThread, pair.holder.handle, 0, 1));
  EXPECT_EQ(fault_of_check(pair.holder.channel), std::nullopt);

  EXPECT_FALSE(device::put_signal(kOneThread, pair.holder.handle, 0, 0, 0, 8, 0) &&
               device::flush(kOneThread, pair.holder.handle));
  EXPECT_THROW(pair.holder.channel.close(), Error);
  EXPECT_NO_THROW(pair.holder.channel.close());
}

TEST(DeviceChannel, ARevokeWaitsForAPutThatHasBegunToStore) {
  /// It stops at its third barrier, which follows the stores.
  struct PausingGroup : device::Thread {
    bool all(bool vote) const {
      if (++*barriers == 3) resume.wait();
      return vote;
    }
    std::atomic<int>* barriers;
    std::shared_future<void> resume;
  };
  DevicePair pair("shm");
  std::atomic<int> barriers = 0;
  std::promise<void> resume;
  const PausingGroup group{{}, &barriers, resume.get_future().share()};
  const std::jthread sender([&] { EXPECT_TRUE(device::put(group, pair.holder.handle, 0, 0, 0, 64)); });
  repeat_until([&] { return barriers == 3; });
  const Transfer fenced = pair.owner.endpoint.revoke(pair.owner.ticket);
  repeat_until([&] { return !device::put(kOneThread, pair.holder.handle, 0, 0, 0, 0); });
  EXPECT_FALSE(fenced.wait_for(50ms));
  resume.set_value();
  fenced.wait();
  EXPECT_EQ(fault_of_check(pair.holder.channel), Fault::access_denied);
}

TEST(DeviceChannel, NoSignalRisesOnceANicHasFailedAWrite) {
  using enum FaultyFabric::Failure;
  for (const FaultyFabric::Failure failure : {lost, half_done, unacknowledged}) {
    FaultyFabric fabric({});
    DevicePair pair(FaultyFabric::kTransport);
    fabric.fail_at(0, failure);
    EXPECT_TRUE(device::put(kOneThread, pair.holder.handle, 0, 0, 0, 4096));
    device::put_signal(kOneThread, pair.holder.handle, 0, 8192, 8192, 64, 0);
    EXPECT_FALSE(device::flush(kOneThread, pair.holder.handle));
    EXPECT_EQ(fault_of_check(pair.holder.channel), Fault::failed);
    pair.holder.channel.close();
    EXPECT_TRUE(pair.signal_is_below(0, 1));
  }
}

TEST(DeviceChannel, NoSignalAnnouncesBytesThatAFlushHasGivenUpOn) {
  FaultyFabric fabric({});
  DevicePair pair(FaultyFabric::kTransport);
  fabric.stall_next();
  EXPECT_TRUE(device::put_signal(kOneThread, pair.holder.handle, 0, 0, 0, 4096, 0));
  repeat_until([&] { return fabric.has_stalled(); });
  EXPECT_FALSE(device::flush(kOneThread, pair.holder.handle, 1));
  const std::uint64_t carried = fabric.carried();
  fabric.resume();
  repeat_until([&] { return fabric.carried() > carried; });
  EXPECT_FALSE(device::wait(kOneThread, pair.owner.handle, 0, 1, device::now() + 50'000'000));
  EXPECT_EQ(fault_of_check(pair.holder.channel), Fault::timeout);
  EXPECT_EQ(fault_of_check(pair.owner.channel), Fault::timeout);
}

TEST(DeviceChannel, AQueueThatStaysFullFailsThePut) {
  FaultyFabric fabric({});
  DevicePair pair(FaultyFabric::kTransport, false, {.queue_depth = 4, .timeout = 50ms});
  fabric.stall_next();
  int accepted = 0;
  while (accepted < 100 && device::put(kOneThread, pair.holder.handle, 0, 0, 0, 64)) ++accepted;
  EXPECT_GE(accepted, 4);
  EXPECT_LE(accepted, 8);
  EXPECT_EQ(fault_of_check(pair.holder.channel), Fault::limit_exceeded);
  fabric.resume();
}

TEST(DeviceChannel, ClosingFinishesThePutsThatAreQueued) {
  FaultyFabric fabric({});
  DevicePair pair(FaultyFabric::kTransport);
  fabric.stall_next();
  for (u64 piece = 0; piece < 1024; ++piece) {
    const u64 at = piece * 7 % 1024 * 256;
    EXPECT_TRUE(device::put_signal(kOneThread, pair.holder.handle, 0, at, at, 256, 1));
  }
  repeat_until([&] { return fabric.has_stalled(); });
  fabric.resume();
  pair.holder.channel.close();
  EXPECT_TRUE(device::wait(kOneThread, pair.owner.handle, 1, 1024, 1));
  EXPECT_TRUE(pair.has(0, DeviceSide::kBytes));
}

}  // namespace
}  // namespace crossdock::testing
