// What a channel does when the process at its other end is stopped, is killed or forks.

#include <sys/wait.h>

#include <filesystem>

#include "tests/engine/support/channel_ends.h"
#include "tests/engine/support/child_process.h"

namespace crossdock::testing {
namespace {

// It writes until its target fails, and then sends the fault.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of memory
const ChildProgram kWritingHolder("writing holder", [](const ProcessPipe& parent) {
  const std::string transport = parent.receive();
  const std::string ticket = parent.receive();
  HolderSide holder(options_of_side("holder", {transport}), ticket, parent.receive(), {.depth = 1});
  std::array<Channel::Completion, 1> completions;
  while (holder.post({{0, 0, 128 << 10}}) != Channel::PostResult::failed) {
    if (holder.channel.poll(completions) == 0) std::this_thread::sleep_for(50us);
  }
  parent.send(std::to_string(static_cast<int>(holder.await_failure())));
  parent.receive();
});

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of memory
const ChildProgram kPollingOwner("polling owner", [](const ProcessPipe& parent) {
  OwnerSide owner(options_of_side("owner", {parent.receive()}));
  parent.send(owner.ticket);
  parent.send(owner.counters_ticket);
  for (;; std::this_thread::sleep_for(50us)) owner.channel.poll({});
});

class ChannelBetweenProcesses : public ::testing::TestWithParam<std::string> {
 protected:
  /// Returns once the child's writes are arriving.
  void start_writing(const ChildProcess& child, OwnerSide& owner) const {
    for (const std::string& message : {GetParam(), owner.ticket, owner.counters_ticket}) child.send(message);
    repeat_until([&] { return owner.channel.poll({}) + owner.counter(0) > 3; });
  }

  HolderSide connect_to(const ChildProcess& child, Duration timeout = kPatience) const {
    child.send(GetParam());
    const std::string ticket = child.receive();
    return {options_of_side("holder", {GetParam()}, timeout), ticket, child.receive()};
  }
};

INSTANTIATE_TEST_SUITE_P(Channels, ChannelBetweenProcesses, ::testing::ValuesIn(process_transports()),
                         [](const auto& test) { return test.param; });

TEST_P(ChannelBetweenProcesses, NothingOfAFrozenHolderLandsAfterARevoke) {
  OwnerSide owner(options_of_side("owner", {GetParam()}, GetParam() == "shm" ? 1s : kPatience));
  const ChildProcess child = ChildProcess::start(kWritingHolder);
  start_writing(child, owner);
  child.stop();
  const Transfer revoke = owner.endpoint.revoke(owner.ticket);
  ASSERT_TRUE(revoke.wait_for(kPatience));
  if (revoke.error()) {
    // Only a holder that was frozen in the middle of copying by itself may hold a revoke up.
    ASSERT_EQ(GetParam(), "shm") << revoke.error()->what();
    child.resume();
    repeat_until([&] {
      const Transfer again = owner.endpoint.revoke(owner.ticket);
      return again.wait_for(kPatience) && !again.error();
    });
  }
  std::ranges::fill(words_of(owner.memory), 0);
  child.resume();
  EXPECT_EQ(static_cast<Fault>(std::stoi(child.receive())), Fault::access_denied);
  EXPECT_EQ(std::ranges::count(words_of(owner.memory), 0), words_of(owner.memory).size());
}

TEST_P(ChannelBetweenProcesses, AKilledHolderLeavesNothingBehindAndHoldsUpNoRevoke) {
  OwnerSide owner(options_of_side("owner", {GetParam()}));
  const auto count_descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  std::ptrdiff_t after_first = 0;
  for (int round = 0; round < 2; ++round) {
    std::atomic_ref(words_of(owner.counters)[0]).store(0);
    ChildProcess child = ChildProcess::start(kWritingHolder);
    start_writing(child, owner);
    child.kill();
    repeat_until([&] { return owner.endpoint.stats().connections == 0; });
    if (round == 0) after_first = count_descriptors();
  }
  repeat_until([&] { return count_descriptors() <= after_first; });
  owner.endpoint.revoke(owner.ticket).wait();
}

TEST_P(ChannelBetweenProcesses, AKilledOwnerIsReportedWithOrWithoutWritesInFlight) {
  for (const bool in_flight : {false, true}) {
    ChildProcess child = ChildProcess::start(kPollingOwner);
    HolderSide holder = connect_to(child);
    ASSERT_EQ(holder.post({{0, 0, 8}}), Channel::PostResult::ok);
    EXPECT_FALSE(holder.collect(1).front().fault);
    child.stop();
    if (in_flight) {
      ASSERT_EQ(holder.post({{0, 0, 8}}), Channel::PostResult::ok);
    }
    holder.channel.submit();
    child.kill();
    // Over shared memory, a write needs nothing of the owner, and has succeeded already.
    if (in_flight) {
      EXPECT_EQ(holder.collect(1).front().fault, GetParam() == "shm" ? std::nullopt : std::optional(Fault::peer_lost));
    }
    EXPECT_EQ(holder.await_failure(), Fault::peer_lost);
  }
}

TEST_P(ChannelBetweenProcesses, AFrozenOwnerMakesACountedWriteTimeOutAndHoldsUpNoClose) {
  const ChildProcess child = ChildProcess::start(kPollingOwner);
  HolderSide holder = connect_to(child, GetParam() == "rdma" ? 4s : 2s);
  ASSERT_EQ(holder.post({{0, 0, 8}}), Channel::PostResult::ok);
  EXPECT_FALSE(holder.collect(1).front().fault);
  child.stop();
  ASSERT_EQ(holder.post({{0, 0, 8}}), Channel::PostResult::ok);
  EXPECT_EQ(holder.collect(1).front().fault, GetParam() == "shm" ? std::nullopt : std::optional(Fault::timeout));
  holder.endpoint.close();
  EXPECT_EQ(holder.post({}), Channel::PostResult::failed);
}

TEST_P(ChannelBetweenProcesses, AForkedChildCannotUseOrDisturbTheChannel) {
  const ChildProcess owner = ChildProcess::start(kPollingOwner);
  HolderSide holder = connect_to(owner);
  const pid_t forked = fork();
  if (forked == 0) {
    const bool refused = holder.channel.post({.target = holder.target, .add = 1}) == Channel::PostResult::failed;
    holder.channel.close();
    {
      const Channel dropped = std::move(holder.channel);
    }
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(forked, &status, 0);
  EXPECT_EQ(status, 0);
  ASSERT_EQ(holder.post({{0, 0, 8}}), Channel::PostResult::ok);
  EXPECT_FALSE(holder.collect(1).front().fault);
}

}  // namespace
}  // namespace crossdock::testing
