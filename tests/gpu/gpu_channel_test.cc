// Channels whose sources or targets are GPU memory.

#include "engine/os/system.h"
#include "tests/engine/support/channel_ends.h"
#include "tests/engine/support/child_process.h"
#include "tests/engine/support/faulty_fabric.h"
#include "tests/gpu/fake_gpus.h"
#include "tests/gpu/waiting_kernel.h"

namespace crossdock::testing {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of memory
const std::vector<std::string> kMapped = {"cuda_ipc", "shm"};
constexpr std::uint64_t kWhole = OwnerSide::kBytes;

/// All the bytes, in blocks that change places.
std::vector<Channel::Block> reversed_blocks(std::uint64_t size) {
  std::vector<Channel::Block> blocks;
  for (std::uint64_t at = 0; at < kWhole; at += size) blocks.push_back({at, kWhole - size - at, size});
  return blocks;
}

std::string with_blocks(std::string target, const std::string& source, const std::vector<Channel::Block>& blocks) {
  for (const Channel::Block& block : blocks)
    target.replace(block.target_offset, block.nbytes, source, block.source_offset, block.nbytes);
  return target;
}

/// Writes new bytes, and checks all of the target.
void expect_arrival(OwnerSide& owner, HolderSide& holder, const std::vector<Channel::Block>& blocks) {
  const std::uint64_t before = owner.counter(0);
  const std::string expected =
      with_blocks(bytes_of(owner.memory), fill_randomly(holder.memory, static_cast<unsigned>(before) + 1), blocks);
  ASSERT_EQ(holder.post(blocks, 2), Channel::PostResult::ok);
  EXPECT_FALSE(holder.collect(1, &owner.channel).front().fault);
  EXPECT_EQ(owner.counter(0), before + 2);
  EXPECT_TRUE(bytes_of(owner.memory) == expected);
}

std::vector<Channel::Block> blocks_of_round(std::uint64_t round) {
  return reversed_blocks(round % 2 == 0 ? kWhole / 2 : 4096);
}

void send_round(HolderSide& holder, std::uint64_t round) {
  fill_randomly(holder.memory, static_cast<unsigned>(round));
  if (holder.post(blocks_of_round(round)) != Channel::PostResult::ok || holder.collect(1).front().fault) {
    throw std::runtime_error("a write has failed");
  }
}

/// In each round, a kernel that is already running waits for the counter, and then takes a copy of the target. A second
/// kernel is queued behind it, which would block any stream that shares its hardware queue.
void expect_kernels_see_rounds(OwnerSide& owner, std::uint64_t rounds, const std::function<void(std::uint64_t)>& send) {
  const Region seen = owner.endpoint.allocate(kWhole, kFirstGpu);
  const Region scratch = owner.endpoint.allocate(kWhole);
  const std::uint64_t* counter = words_of(owner.counters).data();
  for (std::uint64_t round = 1; round <= rounds; ++round) {
    cudaStream_t stream = nullptr;
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    copy_once_counted(counter, round, words_of(owner.memory).data(), words_of(seen).data(), kWhole / 8, stream);
    copy_once_counted(counter, 0, nullptr, nullptr, 0, stream);
    send(round);
    repeat_until([&] { return owner.channel.poll({}) == 0 && cudaStreamQuery(stream) == cudaSuccess; });
    cudaStreamDestroy(stream);
    const std::string sent = fill_randomly(scratch, static_cast<unsigned>(round));
    ASSERT_TRUE(bytes_of(seen) == with_blocks(sent, sent, blocks_of_round(round))) << round;
  }
}

// For each round that it is sent, it writes. For a round of 0, it posts a write and never polls again.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of memory
const ChildProgram kGpuHolder("GPU holder", [](const ProcessPipe& parent) {
  const std::string ticket = parent.receive();
  HolderSide holder(options_of_side("holder", kMapped), ticket, parent.receive(), {.place = kFirstGpu});
  parent.send(holder.channel.path(holder.target));
  while (const std::uint64_t round = std::stoull(parent.receive())) send_round(holder, round);
  parent.send(holder.post(reversed_blocks(4096)) == Channel::PostResult::ok ? "posted" : "refused");
  parent.send(holder.await_failure() == Fault::access_denied ? "denied" : "another fault");
  parent.receive();
});

using GpuChannel = GpuTest;

TEST_F(GpuChannel, AFewRunsTakeTheDriversCopiesAndScatteredBlocksTakeOneKernel) {
  BothSides sides(kMapped, {.place = kFirstGpu});
  EXPECT_EQ(sides.holder.channel.path(sides.holder.target), "gpu");
  KernelGrids grids;
  const auto calls_for = [&](const std::vector<Channel::Block>& blocks) {
    cuda_shim::cuMemcpyAsync.take_calls();
    cuda_shim::cuStreamWriteValue32.take_calls();
    expect_arrival(sides.owner, sides.holder, blocks);
    return std::tuple(cuda_shim::cuMemcpyAsync.take_calls(), cuda_shim::cuStreamWriteValue32.take_calls(),
                      grids.take().size());
  };
  EXPECT_EQ(calls_for({{3, 5, kWhole - 5}}), std::tuple(1, 1, 0));
  EXPECT_EQ(calls_for(reversed_blocks(kWhole / 4)), std::tuple(4, 1, 0));
  EXPECT_EQ(calls_for(reversed_blocks(1024)), std::tuple(0, 0, 1));
  EXPECT_EQ(calls_for(scattered_blocks(1000, 1024)), std::tuple(0, 0, 1));
  EXPECT_EQ(calls_for({}), std::tuple(0, 0, 0));
}

TEST_F(GpuChannel, WorksBetweenAllKindsOfMemoryOnEveryRoute) {
  const FaultyFabric fabric({.copy = copy_anywhere});
  const std::vector<std::tuple<std::vector<std::string>, Place, Place, std::string>> routes = {
      {kMapped, kFirstGpu, kPinned, "gpu"},
      {kMapped, kPinned, kFirstGpu, "gpu"},
      {{"cuda_ipc"}, kFirstGpu, kFirstGpu, "gpu"},  // Without shm, the owner's thread raises the counters.
      {kMapped, Place{}, kFirstGpu, "transfers"},
      {{"tcp"}, kFirstGpu, kFirstGpu, "transfers"},
      {{FaultyFabric::kTransport}, kFirstGpu, kFirstGpu, "nic"},
  };
  for (const auto& [transports, from, to, path] : routes) {
    SCOPED_TRACE(transports.front() + " from " + from.name() + " to " + to.name());
    OwnerSide owner(options_of_side("owner", transports), to, kPinned);
    HolderSide holder(options_of_side("holder", transports), owner.ticket, owner.counters_ticket, {.place = from});
    EXPECT_EQ(holder.channel.path(holder.target), path);
    expect_arrival(owner, holder, {{1, 2, kWhole - 2}});
    expect_arrival(owner, holder, scattered_blocks(100, 1024));
    EXPECT_THROW(holder.channel.add_counters(holder.endpoint.allocate(8, kFirstGpu)), std::invalid_argument);
    EXPECT_THROW(holder.channel.add_source(holder.endpoint.allocate(8, from.on_gpu() ? Place{} : kFirstGpu)),
                 std::invalid_argument);
  }
}

TEST_F(GpuChannel, AFullQueueOfBothKindsOfCopyCountsEachOnce) {
  constexpr std::uint64_t kWrites = 256;
  BothSides sides(kMapped, {.place = kFirstGpu});
  const std::string source = fill_randomly(sides.holder.memory, 1);
  std::string expected(kWhole, 0);
  for (std::uint64_t index = 0; index < kWrites; ++index) {
    const std::vector<Channel::Block> blocks = scattered_blocks(index % 3 == 0 ? 32 : 2, 128, index * 4096);
    expected = with_blocks(std::move(expected), source, blocks);
    ASSERT_EQ(sides.holder.post(blocks), Channel::PostResult::ok);
  }
  EXPECT_EQ(sides.holder.post({}), Channel::PostResult::queue_full);
  for (const Channel::Completion& completion : sides.collect(kWrites)) EXPECT_FALSE(completion.fault);
  EXPECT_EQ(sides.owner.counter(0), kWrites);
  EXPECT_TRUE(bytes_of(sides.owner.memory) == expected);
}

TEST_F(GpuChannel, AKernelThatWaitsForTheCounterSeesTheBytes) {
  BothSides sides(kMapped, {.place = kFirstGpu});
  // The sources are filled beforehand, since that copy's stream may wait behind the kernels.
  constexpr std::uint64_t kRounds = 40;
  std::vector<Channel::SourceId> sources(1);
  for (unsigned round = 1; round <= kRounds; ++round) {
    const Region source = sides.holder.endpoint.allocate(kWhole, kFirstGpu);
    fill_randomly(source, round);
    sources.push_back(sides.holder.channel.add_source(source));
  }
  expect_kernels_see_rounds(sides.owner, kRounds, [&](std::uint64_t round) {
    sides.holder.source = sources[round];
    EXPECT_FALSE(sides.write(blocks_of_round(round)));
  });
}

TEST_F(GpuChannel, AnotherProcessWritesAndIsFencedThoughItNeverPolls) {
  constexpr std::uint64_t kRounds = 10;
  OwnerSide owner(options_of_side("owner", kMapped), kFirstGpu, kPinned);
  const ChildProcess child = ChildProcess::start(kGpuHolder);
  child.send(owner.ticket);
  child.send(owner.counters_ticket);
  ASSERT_EQ(child.receive(), "gpu");
  expect_kernels_see_rounds(owner, kRounds, [&](std::uint64_t round) { child.send(std::to_string(round)); });

  child.send("0");
  ASSERT_EQ(child.receive(), "posted");
  owner.endpoint.revoke(owner.ticket).wait();
  const std::string refilled = fill_randomly(owner.memory, 99);
  EXPECT_EQ(child.receive(), "denied");
  EXPECT_EQ(owner.counter(0), kRounds + 1);
  EXPECT_TRUE(bytes_of(owner.memory) == refilled);
}

TEST_F(GpuChannel, ClosingEndsEveryWriteAndFencesTheTarget) {
  constexpr std::uint64_t kWrites = 100;
  const std::vector<std::function<void(BothSides&)>> closers = {
      [](BothSides& sides) { sides.holder.endpoint.close(); }, [](BothSides& sides) { sides.holder.memory.close(); },
      [](BothSides& sides) { sides.owner.endpoint.revoke(sides.owner.ticket).wait(); }};
  for (const auto& close : closers) {
    BothSides sides(kMapped, {.place = kFirstGpu});
    for (std::uint64_t index = 0; index < kWrites; ++index) {
      ASSERT_EQ(sides.holder.post(blocks_of_round(index)), Channel::PostResult::ok);
    }
    close(sides);
    const std::string refilled = fill_randomly(sides.owner.memory, 7);
    const std::uint64_t succeeded = successes(sides.collect(kWrites));
    EXPECT_EQ(sides.owner.counter(0), succeeded);
    EXPECT_TRUE(bytes_of(sides.owner.memory) == refilled);
  }
}

TEST_F(GpuChannel, ACopyThatIsHeldUpTimesItsTargetOutAndEndsOnlyOnceItIsDone) {
  BothSides sides(kMapped, {.place = kFirstGpu}, 2s);
  const Region gate = sides.holder.endpoint.allocate(8, kPinned);
  const auto held_up = cuda_shim::cuMemcpyAsync.intercept(
      [&](const auto& real, CUdeviceptr to, CUdeviceptr from, std::size_t nbytes, CUstream stream) {
        copy_once_counted(words_of(gate).data(), 1, nullptr, nullptr, 0, stream);
        return real(to, from, nbytes, stream);
      });
  ASSERT_EQ(sides.holder.post({{0, 0, 8}}), Channel::PostResult::ok);
  EXPECT_EQ(sides.holder.await_failure(), Fault::timeout);
  std::array<Channel::Completion, 1> ended;
  EXPECT_EQ(sides.holder.channel.poll(ended), 0);
  std::atomic_ref(words_of(gate)[0]).store(1);
  EXPECT_EQ(sides.collect(1).size(), 1);
}

TEST_F(GpuChannel, ADriverThatRefusesACopyFailsTheTarget) {
  BothSides sides(kMapped, {.place = kFirstGpu});
  const auto refused = cuda_shim::cuMemcpyAsync.fail_with(CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(sides.write({{0, 0, 8}}), Fault::failed);
  EXPECT_EQ(sides.owner.counter(0), 0);
  EXPECT_EQ(sides.holder.post({}), Channel::PostResult::failed);
}

TEST_F(GpuChannel, ANicReadsTheBytesBackBeforeTheyCountUnlessTheGpuOrdersThem) {
  for (const bool ordered : {true, false}) {
    const auto faked = fake_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
                                      ordered ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : 0);
    std::atomic<std::uint64_t> last_read = 0;
    const FaultyFabric fabric({.copy = [&](std::uint64_t to, std::uint64_t from, std::size_t nbytes) {
      if (nbytes == 1) last_read = from;
      copy_anywhere(to, from, nbytes);
    }});
    BothSides sides({FaultyFabric::kTransport}, {.place = kFirstGpu});
    expect_arrival(sides.owner, sides.holder, {{0, 64, 1000}});
    EXPECT_EQ(last_read, ordered ? 0 : os::address_of(sides.owner.memory.memory().data) + 1063);
  }
}

}  // namespace
}  // namespace crossdock::testing
