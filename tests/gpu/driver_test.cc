// What the engine asks of the CUDA driver on machines that one GPU only stands in for.

#include <fcntl.h>

#include <numeric>

#include "engine/device/gpu.h"
#include "tests/engine/support/channel_ends.h"
#include "tests/engine/support/child_process.h"
#include "tests/engine/support/faulty_fabric.h"
#include "tests/gpu/fake_gpus.h"

namespace crossdock::testing {
namespace {

namespace shim = cuda_shim;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of memory
const EndpointOptions kOverCudaIpc{.listen = "127.0.0.1", .transports = {{"cuda_ipc", "shm"}}};

/// Makes this process seem to have an IMEX channel. Allocations really have descriptors alone.
struct FakeImex {
  static CUmemAllocationProp without_fabric(CUmemAllocationProp properties) {
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    return properties;
  }

  CUmemAllocationProp asked{};
  std::array<std::shared_ptr<void>, 4> hooks = {
      shim::cuMemGetAllocationGranularity.intercept(
          [](const auto& next, auto* unit, const auto* properties, auto option) {
            const CUmemAllocationProp real = without_fabric(*properties);
            return next(unit, &real, option);
          }),
      shim::cuMemCreate.intercept(
          [this](const auto& next, auto* handle, auto size, const auto* properties, auto flags) {
            const CUmemAllocationProp real = without_fabric(asked = *properties);
            return next(handle, size, &real, flags);
          }),
      shim::cuPointerGetAttributes.intercept(
          [this](const auto& next, unsigned count, auto* names, void** values, auto at) {
            const CUresult result = next(count, names, values, at);
            for (unsigned index = 0; index < count; ++index) {
              if (names[index] != CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) continue;
              *static_cast<std::uint64_t*>(values[index]) = asked.requestedHandleTypes;
            }
            return result;
          }),
      shim::cuMemExportToShareableHandle.intercept([](const auto& next, void* out, auto handle, auto type, auto flags) {
        return type == CU_MEM_HANDLE_TYPE_FABRIC ? CUDA_SUCCESS : next(out, handle, type, flags);
      }),
  };
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only for want of memory
const ChildProgram kHolderWithoutImex("holder without IMEX", [](const ProcessPipe& parent) {
  const auto no_channel = shim::cuMemCreate.fail_with(CUDA_ERROR_NOT_PERMITTED);
  Endpoint holder(kOverCudaIpc);
  const Remote remote = holder.open(parent.receive());
  const Region source = holder.allocate(remote.nbytes(), kFirstGpu);
  fill_randomly(source, 5);
  const Transfer write = holder.write(source, remote);
  write.wait();
  parent.send(write.path());
  parent.receive();
});

using Allocation = GpuTest;

TEST_F(Allocation, OnAFabricIsRdmaCapableWhereTheDeviceIs) {
  FakeImex imex;
  Endpoint endpoint(kOverCudaIpc);
  for (const int capable : {1, 0}) {
    const auto faked = fake_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, capable);
    endpoint.allocate(100, kFirstGpu);
    EXPECT_EQ(imex.asked.allocFlags.gpuDirectRDMACapable, capable);
    EXPECT_EQ(imex.asked.requestedHandleTypes, CU_MEM_HANDLE_TYPE_FABRIC | CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  }
}

TEST_F(Allocation, OnAFabricIsMappedByALocalPeerThatHasNoImexChannel) {
  FakeImex imex;
  Endpoint owner(kOverCudaIpc);
  const Region region = owner.allocate(3 << 20, kFirstGpu);
  const GpuRange range = gpu().inspect(0, reinterpret_cast<std::uint64_t>(region.memory().data), 1);
  ASSERT_EQ(range.sharing, GpuSharing::fabric);
  EXPECT_EQ(gpu().share(range, 0, false).descriptor, -1) << "a peer on another host needs the fabric handle";

  const ChildProcess child = ChildProcess::start(kHolderWithoutImex);
  child.send(owner.export_span(region));
  EXPECT_EQ(child.receive(), "kernel");
  const std::string written = bytes_of(region);
  EXPECT_TRUE(written == fill_randomly(region, 5));
}

/// A holder with memory on the first GPU, and an owner with as much on the GPU that the test names.
struct TwoGpus {
  static constexpr std::uint64_t kBytes = 160 << 20;

  explicit TwoGpus(Place owners = kSecondGpu, const EndpointOptions& options = kOverCudaIpc)
      : holder(options),
        theirs(owners == kSecondGpu ? owner.register_memory(memory_on_second_gpu(kBytes))
                                    : owner.allocate(kBytes, owners)) {}

  /// Moves all the bytes in blocks, which the two sides have in opposite orders.
  void move_blocks(std::uint64_t size, Action action = Action::write) {
    std::vector<std::int64_t> ids(kBytes / size);
    std::iota(ids.rbegin(), ids.rend(), 0);
    const bool writes = action == Action::write;
    const std::string sent = fill_randomly(writes ? ours : theirs, ++seed);
    const RemoteSpan there = remote.blocks(ids, {size});
    const Transfer transfer = writes ? holder.write(ours, there) : holder.read(there, ours);
    transfer.wait();
    EXPECT_EQ(transfer.path(), "kernel");
    const std::string received = bytes_of(writes ? theirs : ours);
    for (std::uint64_t at = 0; at < kBytes; at += size) {
      ASSERT_EQ(sent.compare(at, size, received, kBytes - size - at, size), 0) << at;
    }
  }

  Endpoint owner{kOverCudaIpc};
  Endpoint holder;
  Region theirs;
  Region ours = holder.allocate(kBytes, kFirstGpu);
  Remote remote = holder.open(owner.export_span(theirs));
  KernelGrids grids;
  unsigned seed = 0;
};

using BetweenGpus = GpuTest;

TEST_F(BetweenGpus, AKernelTakes24SmsUnlessTheSettingSaysOtherwise) {
  const auto largest_grid = [](TwoGpus&& gpus) {
    gpus.move_blocks(32 << 10);
    const std::vector<unsigned> grids = gpus.grids.take();
    return grids.empty() ? 0 : std::ranges::max(grids);
  };
  EXPECT_EQ(largest_grid(TwoGpus(kSecondGpu)), 24);
  EXPECT_GT(largest_grid(TwoGpus(kFirstGpu)), 1000);
  EndpointOptions more = kOverCudaIpc;
  more.settings["cuda_max_sms"] = "40";
  EXPECT_EQ(largest_grid(TwoGpus(kSecondGpu, more)), 40);
}

TEST_F(BetweenGpus, LongRunsGoByTheDriversCopiesAndLaunchNoKernel) {
  TwoGpus gpus;
  for (const Action action : {Action::write, Action::read}) {
    for (const std::uint64_t size : {TwoGpus::kBytes, std::uint64_t{1} << 20}) {
      shim::cuMemcpyAsync.take_calls();
      gpus.move_blocks(size, action);
      EXPECT_EQ(shim::cuMemcpyAsync.take_calls(), TwoGpus::kBytes / size);
    }
  }
  EXPECT_TRUE(gpus.grids.take().empty());
}

TEST_F(BetweenGpus, TheDriversCopiesNeedNoStreamMemoryOperationAndReportAFailure) {
  TwoGpus gpus;
  const auto unsupported = shim::cuStreamWriteValue32.fail_with(CUDA_ERROR_NOT_SUPPORTED);
  gpus.move_blocks(16 << 20);
  const auto refused = shim::cuMemcpyAsync.fail_with(CUDA_ERROR_INVALID_VALUE);
  EXPECT_THROW(gpus.holder.write(gpus.ours, gpus.remote).wait(), Error);
}

TEST_F(BetweenGpus, AtomicsGoThroughTheOwnerUnlessTheDriverSaysThatTheyAreNative) {
  const Memory word = memory_on_second_gpu(8);
  std::uint64_t sum = 0;
  for (const auto& [result, native, path] :
       {std::tuple(CUDA_SUCCESS, 1, "kernel"), std::tuple(CUDA_SUCCESS, 0, "control"),
        std::tuple(CUDA_ERROR_INVALID_DEVICE, 1, "control")}) {
    const auto faked = shim::cuDeviceGetP2PAttribute.intercept(
        [answer = result, value = native](const auto&, int* out, auto attribute, CUdevice from, CUdevice to) {
          EXPECT_EQ(std::tuple(attribute, from, to), std::tuple(CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, 0, 1));
          *out = value;
          return answer;
        });
    Endpoint owner(kOverCudaIpc);
    Endpoint holder(kOverCudaIpc);
    const Remote remote = holder.open(owner.export_span(owner.register_memory(word)));
    const Region uses_first_gpu = holder.allocate(8, kFirstGpu);
    shim::cuDeviceGetP2PAttribute.take_calls();
    const Transfer add = holder.fetch_add(remote, 5);
    EXPECT_EQ(add.wait(), std::exchange(sum, sum + 5));
    EXPECT_EQ(add.path(), path);
    EXPECT_GT(shim::cuDeviceGetP2PAttribute.take_calls(), 0);
  }
}

using DmaBuf = GpuTest;

TEST_F(DmaBuf, IsExportedOnceForEachPieceAndMappedByPcieOnlyForDataDirect) {
  constexpr std::uint64_t kPieceBytes = 2 << 20;
  constexpr std::size_t kPieces = 3;
  for (const bool data_direct : {false, true}) {
    std::vector<std::uint64_t> flags;
    const auto faked = shim::cuMemGetHandleForAddressRange.intercept(
        [&](const auto&, void* out, CUdeviceptr address, std::size_t size, auto type, std::uint64_t flag) {
          EXPECT_EQ(std::tuple(address % 4096, size, type),
                    std::tuple(0, kPieceBytes, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD));
          flags.push_back(flag);
          *static_cast<int*>(out) = open("/dev/null", O_RDONLY | O_CLOEXEC);
          return CUDA_SUCCESS;
        });
    FaultyFabric fabric({.largest_region = kPieceBytes, .data_direct = data_direct, .copy = copy_anywhere});
    Endpoint owner(options_of_side("owner", {FaultyFabric::kTransport}));
    Endpoint holder(options_of_side("holder", {FaultyFabric::kTransport}));
    const Region theirs = owner.allocate(kPieces * kPieceBytes, kFirstGpu);
    const Region ours = holder.allocate(theirs.nbytes());
    const std::string sent = fill_randomly(ours, 1);
    holder.write(ours, holder.open(owner.export_span(theirs))).wait();
    EXPECT_TRUE(bytes_of(theirs) == sent);

    const std::vector<MemoryRequest> keys = fabric.keys_to(reinterpret_cast<std::uint64_t>(theirs.memory().data));
    EXPECT_EQ(keys.size(), 2);
    for (const MemoryRequest& key : keys)
      EXPECT_EQ(std::pair(key.dma_buf >= 0, key.data_direct), std::pair(true, data_direct));
    EXPECT_EQ(flags, std::vector<std::uint64_t>(kPieces, data_direct ? 1 : 0));
  }
}

TEST_F(DmaBuf, IsNotMadeForNicsOnAnotherNumaNode) {
  const FaultyFabric fabric({.distances = {kFarDistance, kFarDistance}, .copy = copy_anywhere});
  Endpoint owner(options_of_side("owner", {FaultyFabric::kTransport}));
  Endpoint holder(options_of_side("holder", {FaultyFabric::kTransport}));
  const Remote remote = holder.open(owner.export_span(owner.allocate(1 << 20, kFirstGpu)));
  shim::cuMemGetHandleForAddressRange.take_calls();
  const Transfer write = holder.write(holder.allocate(remote.nbytes()), remote);
  write.wait();
  EXPECT_EQ(write.path(), "packed");
  EXPECT_NE(peer_of(remote).explain().find("too far for GPUDirect"), std::string::npos);
  EXPECT_EQ(shim::cuMemGetHandleForAddressRange.take_calls(), 0);
}

}  // namespace
}  // namespace crossdock::testing
