// Tests which fabrics are found in made-up sysfs trees, and what is then said of NCCL.

#include "engine/os/fabrics.h"

#include <gtest/gtest.h>

#include <fstream>

#include "backends/nccl/network.h"
#include "crossdock/error.h"
#include "crossdock/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

class FabricSysfs : public ::testing::Test {
 protected:
  ~FabricSysfs() override {
    std::error_code ignored;
    std::filesystem::remove_all(root, ignored);
  }

  void write(const std::string& file, std::string_view line) const {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << line << '\n';
  }

  void add_pci(const std::string& folder, std::string_view vendor, std::string_view device) const {
    write(folder + "/vendor", vendor);
    write(folder + "/device", device);
  }

  os::Fabrics found() const { return os::Fabrics::find(root); }

  const std::filesystem::path root = ::testing::TempDir() + fmt::format("fabrics-{}", os::random<std::uint64_t>());
};

TEST_F(FabricSysfs, EfaIsNoInfiniBandAndCountsOnlyWhileItsPortIsUp) {
  add_pci("class/infiniband/rdmap79s0/device", "0x1d0f", "0xefa2");
  write("class/infiniband/rdmap79s0/node_type", "7: unspecified");
  write("class/infiniband/rdmap79s0/ports/1/state", "1: DOWN");
  EXPECT_FALSE(found().efa);
  write("class/infiniband/rdmap79s0/ports/1/state", "4: ACTIVE");
  EXPECT_TRUE(found().efa);
  EXPECT_FALSE(found().rdma);

  add_pci("class/infiniband/rdmap79s0/device", "0x15b3", "0x1021");
  write("class/infiniband/rdmap79s0/node_type", "1: CA");
  EXPECT_FALSE(found().efa);
  EXPECT_TRUE(found().rdma);
}

TEST_F(FabricSysfs, TcpxNeedsAGpuAndNicsBesideTheHostsOwn) {
  write("class/dmi/id/product_name", "Google Compute Engine");
  add_pci("bus/pci/devices/0000:04:00.0", "0x10de", "0x2330");
  for (int nic = 0; nic < 5; ++nic) {
    EXPECT_FALSE(found().tcpx);
    add_pci(fmt::format("bus/pci/devices/0000:1{}:00.0", nic), "0x1ae0", "0x0042");
  }
  EXPECT_TRUE(found().tcpx);
  std::filesystem::remove_all(root / "bus/pci/devices/0000:04:00.0");
  EXPECT_FALSE(found().tcpx);
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs
TEST(NcclNetwork, ItCountsAsSocketsUnlessAFabricIsCertain) {
  const auto is_on_sockets = [](const os::Fabrics& fabrics) { return !nccl::sockets_remark(fabrics).empty(); };
  unsetenv("NCCL_NET");
  setenv("NCCL_IB_DISABLE", "1", 1);
  EXPECT_TRUE(is_on_sockets({.rdma = true}));
  unsetenv("NCCL_IB_DISABLE");
  EXPECT_FALSE(is_on_sockets({.rdma = true}));
  EXPECT_TRUE(is_on_sockets({}));
  EXPECT_TRUE(is_on_sockets({.tcpx = true}));
  EXPECT_TRUE(is_on_sockets({.efa = true}));
  setenv("NCCL_NET", "Libfabric", 1);
  EXPECT_FALSE(is_on_sockets({.efa = true}));
  setenv("NCCL_NET", "socket", 1);
  EXPECT_TRUE(is_on_sockets({.rdma = true, .efa = true}));
  unsetenv("NCCL_NET");
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(NcclNetwork, OnTcpxItStaysOffUntilNamedAndOneWarningSaysWhatToSet) {
  static std::vector<std::string> warnings;
  const LogSink earlier = set_log_sink([](LogLevel, const std::string& line) { warnings.push_back(line); });
  const auto refusal = [](const Settings& settings, const os::Fabrics& fabrics) -> std::string {
    try {
      nccl::require_named(settings, fabrics);
    } catch (const Error& error) {
      return error.what();
    }
    return {};
  };
  EXPECT_NE(refusal({}, {}), "");
  EXPECT_TRUE(warnings.empty());
  const std::string advice = refusal({}, {.tcpx = true});
  EXPECT_NE(advice.find("CROSSDOCK_TRANSPORTS=cuda_ipc,shm,nccl,tcp"), std::string::npos);
  EXPECT_EQ(refusal({}, {.tcpx = true}), advice);
  EXPECT_EQ(warnings, std::vector{advice});
  EXPECT_EQ(refusal({.transports = {"nccl", "tcp"}}, {.tcpx = true}), "");
  set_log_sink(earlier);
}

}  // namespace
}  // namespace crossdock
