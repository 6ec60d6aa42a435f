// Tests which NCCL communicators the limit closes. Their staging queues are given host memory, so no GPU is needed.

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "backends/nccl/communicator_limit.h"
#include "engine/os/socket.h"

namespace crossdock::nccl {
namespace {

class Communicators : public ::testing::Test {
 protected:
  std::shared_ptr<StagingQueue> add(bool ready = true) {
    auto staging_queue = std::make_shared<StagingQueue>();
    const std::shared_ptr<char[]> memory = std::make_unique_for_overwrite<char[]>(StagingQueue::bytes_needed());
    memories.emplace_back(memory);
    staging_queue->set_memory(0, memory);
    if (ready) staging_queue->mark_ready();
    limit.add(staging_queue);
    return staging_queue;
  }

  void enforce_later() { limit.enforce(Clock::now() + CommunicatorLimit::kIdleAfter); }

  CommunicatorLimit limit{2};
  std::vector<std::weak_ptr<void>> memories;
};

TEST_F(Communicators, TheLeastRecentlyUsedAreClosedAndFreeTheirMemory) {
  const std::array all = {add(), add(), add(), add()};
  all[0]->reserve();
  enforce_later();
  for (std::size_t index = 0; index < all.size(); ++index) {
    EXPECT_EQ(all[index]->closed(), index == 1 || index == 2) << index;
    EXPECT_EQ(memories[index].expired(), all[index]->closed()) << index;
  }
}

TEST_F(Communicators, NoneIsClosedWhileItStartsOrWorksOrPauses) {
  const Instant start = Clock::now();
  const std::array all = {add(false), add(), add()};
  limit.enforce(start + CommunicatorLimit::kIdleAfter / 2);
  const GpuSideChannel::StagingBuffer incoming = all[1]->reserve();
  GpuSideChannel::StagingBuffer outgoing = all[2]->open_side_channel(7)->take(-1);
  enforce_later();
  EXPECT_TRUE(std::ranges::none_of(all, &StagingQueue::closed));
  outgoing.reset();
  enforce_later();
  EXPECT_TRUE(all[2]->closed());
}

TEST_F(Communicators, AFailedCommunicatorDoesNotCountAgainstTheLimit) {
  const std::array all = {add(), add(), add()};
  all[2]->close({Fault::failed, "its peer has gone"});
  enforce_later();
  EXPECT_FALSE(all[0]->closed() || all[1]->closed());
}

TEST_F(Communicators, AClosedQueueKeepsItsMemoryUntilTheLastBufferIsDropped) {
  const auto queue = add();
  std::unique_ptr<GpuSideChannel> side_channel = queue->open_side_channel(7);
  queue->deliver({{7, 8}, queue->reserve()});
  queue->deliver({{7, 8}, queue->reserve()});
  GpuSideChannel::StagingBuffer received = side_channel->receive(8, 0);
  ASSERT_TRUE(received);

  queue->close({Fault::failed, "its peer has gone"});
  EXPECT_THROW(side_channel->take(0), Error);
  EXPECT_THROW(side_channel->receive(8, 0), Error);
  received.reset();
  EXPECT_FALSE(memories[0].expired());
  side_channel.reset();
  EXPECT_TRUE(memories[0].expired());
}

TEST_F(Communicators, BothEndsOfAConnectionSeeThatItsCommunicatorWasClosed) {
  std::array<int, 2> pair{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
  const std::array ends = {os::Fd(pair[0], "pair"), os::Fd(pair[1], "pair")};
  const std::array all = {add(), add(), add()};
  all[0]->watch_socket(ends[0]);
  enforce_later();
  char byte = 0;
  const iovec buffer{&byte, 1};
  for (const os::Fd& end : ends) EXPECT_THROW(os::receive(end, {&buffer, 1}), os::SystemError);
}

}  // namespace
}  // namespace crossdock::nccl
