// Tests the verbs module under tests/shims/verbs.cc. tests/conformance/test_vendor_rules.py runs this in the virtual
// machine.

#include "backends/rdma/verbs.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "backends/rdma/ports.h"
#include "engine/os/module.h"
#include "engine/os/system.h"
#include "engine/rdma/gpu_piece.h"
#include "tests/engine/support/two_endpoints.h"

namespace crossdock::testing {
namespace {

TEST(Verbs, ThePcieMappingGoesWithDataDirectWhoseFlushWorks) {
  const auto shim_value = reinterpret_cast<long (*)(const char*)>(dlsym(RTLD_DEFAULT, "verbs_shim_value"));
  if (!shim_value) GTEST_SKIP() << "needs the verbs shim: run `make test-rdma`";
  const SysfsPort port = find_ports("/sys", {}).at(0);
  std::shared_ptr<VerbsNic> nic;
  reinterpret_cast<decltype(&crossdock_open_nic)>(os::module_entry(kVerbsModule, "crossdock_open_nic"))(
      {.device = port.device,
       .find_source = [&] { return VerbsSource{static_cast<std::uint8_t>(port.info.gid_index), port.gid}; },
       .retry_timeout = 2s},
      nic);
  ASSERT_TRUE(nic->has_data_direct());
  EXPECT_TRUE(nic->data_direct_folder().starts_with("/devices/pci"));

  const Words source = {7};
  const Words sink = {0};
  GpuPiece piece({os::address_of(source.data()), 8}, [](std::uint64_t, std::uint64_t, Gpu::DmaBufMapping mapping) {
    return memfd_create(mapping == Gpu::DmaBufMapping::pcie ? "pcie" : "standard", MFD_CLOEXEC);
  });
  EXPECT_FALSE(piece.register_with(*nic, false)->needs_flush);
  const std::unique_ptr<MemoryRegion> direct = piece.register_with(*nic, true);
  EXPECT_TRUE(direct->needs_flush);
  EXPECT_EQ(std::pair(shim_value("ibv_reg_dmabuf_mr"), shim_value("mlx5dv_reg_dmabuf_mr")), std::pair(1L, 1L));

  const std::unique_ptr<MemoryRegion> target = nic->register_memory({os::address_of(sink.data()), 1, true});
  const std::unique_ptr<QueuePairs> loopback = nic->create_queue_pairs({.depth = 1});
  loopback->connect(loopback->address());
  const WorkRequest write{os::address_of(sink.data()), target->remote_key, 1};
  const Sge byte{os::address_of(source.data()), 1, direct->local_key};
  loopback->post(0, {&write, 1}, {&byte, 1}, {});
  Completion completion;
  ASSERT_TRUE(eventually([&] { return loopback->poll({&completion, 1}) == 1; }));
  EXPECT_EQ(sink[0], 7) << completion.reason;
}

}  // namespace
}  // namespace crossdock::testing
