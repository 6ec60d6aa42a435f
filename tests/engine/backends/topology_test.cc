// Tests which NICs count as nearest to a GPU and to host memory.

#include "backends/rdma/topology.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <sstream>
#include <thread>

#include "engine/os/mapping.h"
#include "tests/engine/support/made_up_sysfs.h"

namespace crossdock::testing {
namespace {

class Nearness : public Sysfs {
 protected:
  void add_gpu(const fs::path& path, int node) const {
    const fs::path folder = add_pci(path, node);
    write(folder / "class", "0x030200");
    write(folder / "vendor", "0x10de");
  }

  /// Adds GPUs at 0000:00:1N.0 and NICs at 0000:00:2N.0, all on one bus. The first half of each is on node 0.
  void add_flat_machine(int gpus, int nics) const {
    for (int index = 0; index < gpus; ++index)
      add_gpu(fmt::format("pci0000:00/0000:00:1{}.0", index), 2 * index / gpus);
    for (int index = 0; index < nics; ++index)
      add_port(fmt::format("n{}", index), {{kIpv4}},
               add_pci(fmt::format("pci0000:00/0000:00:2{}.0", index), 2 * index / nics));
  }

  Topology topology() const {
    std::vector<NicFolders> nics;
    for (const SysfsPort& port : ports())
      nics.push_back({port.pci, data_direct.contains(port.device) ? data_direct.at(port.device) : ""});
    return {root, described, nics};
  }

  std::string names_of_nearest(const Distances& distances) const {
    std::vector<std::string> names;
    const std::vector<SysfsPort> all = ports();
    for (std::size_t index = 0; index < all.size(); ++index) {
      if ((nearest_nics(distances, first_nics(all.size())) & nic_bit(index)) != 0)
        names.push_back(all[index].info.name);
    }
    return fmt::format("{}", fmt::join(names, " "));
  }
  std::string nearest_to(const Location& memory) const { return names_of_nearest(topology().from(memory)); }
  std::string nearest_to(std::string_view gpu) const { return names_of_nearest(topology().from_gpu(gpu)); }

  PciTree read_text(std::string_view text) const {
    write(root / "topology.xml", text);
    return read_topology_file(root / "topology.xml");
  }

  PciTree described;
  std::map<std::string, fs::path> data_direct;
};

// The server has two sockets. Each socket has a switch with two more below it, and each of those has a GPU and a NIC.
TEST_F(Nearness, OnAServerWithSwitchesEachGpuHasItsOwnNic) {
  for (int index = 0; index < 4; ++index) {
    const int socket = index / 2;
    const std::string inner = fmt::format("pci0000:{}0/0000:{}0:01.0/0000:{}1:00.0/0000:{}2:0{}.0/0000:a{}:00.0/",
                                          socket, socket, socket, socket, index, index);
    add_pci(fmt::format("{}0000:b{}:00.0/0000:c{}:00.0", inner, index, index), socket);
    add_port(fmt::format("mlx5_{}", 3 - index), {{kIpv4}},
             add_pci(fmt::format("{}0000:b{}:01.0/0000:d{}:00.0", inner, index, index), socket));
  }
  EXPECT_EQ(nearest_to("0000:c0:00.0"), "mlx5_3");
  EXPECT_EQ(nearest_to("0000:c3:00.0"), "mlx5_0");
  EXPECT_EQ(nearest_to(Location{.node = 1}), "mlx5_1 mlx5_0");
  EXPECT_EQ(nearest_to(Location{}), "mlx5_3 mlx5_2 mlx5_1 mlx5_0");
  const auto distance_to = [&](std::size_t port) { return PciDistance{topology().from_gpu("0000:c0:00.0")[port]}; };
  EXPECT_EQ(distance_to(1), PciDistance::several_switches);
  EXPECT_EQ(distance_to(2), PciDistance::far);
}

TEST_F(Nearness, WithoutSwitchesTheRootComplexAndThenTheNodeDecide) {
  add_pci("pci0000:00/0000:00:01.0/0000:01:00.0", 0);
  add_pci("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 1);
  add_port("same_root", {{kIpv4}}, add_pci("pci0000:00/0000:00:03.0/0000:02:00.0", 0));
  add_port("node_0", {{kIpv4}}, add_pci("pci0000:40/0000:40:01.0/0000:41:00.0", 0));
  add_port("node_1", {{kIpv4}}, add_pci("pci0000:80/0000:80:01.0/0000:81:00.0", 1));
  EXPECT_EQ(nearest_to("0000:01:00.0"), "same_root");
  EXPECT_EQ(nearest_to("0000:c1:00.0"), "node_1");
}

TEST_F(Nearness, OnAFlatBusTheGpusOfANodeShareOutItsNics) {
  add_flat_machine(4, 8);
  EXPECT_EQ(nearest_to("0000:00:10.0"), "n0 n1");
  EXPECT_EQ(nearest_to("0000:00:11.0"), "n2 n3");
  EXPECT_EQ(nearest_to("0000:00:13.0"), "n6 n7");
  EXPECT_EQ(PciDistance{topology().from_gpu("0000:00:10.0")[7]}, PciDistance::far);
  fs::remove_all(root);
  add_flat_machine(8, 4);
  EXPECT_EQ(nearest_to("0000:00:11.0") + nearest_to("0000:00:12.0") + nearest_to("0000:00:17.0"), "n0n1n3");
}

TEST_F(Nearness, TheOnlyGpuOfAMachineThatHidesItsTopologyUsesEveryNic) {
  add_gpu("pci0000:00/0000:00:04.0", -1);
  add_port("first", {{kIpv4}}, add_pci("pci0000:00/0000:00:05.0", -1));
  add_port("second", {{kIpv4}}, add_pci("pci0000:00/0000:00:06.0", -1));
  EXPECT_EQ(nearest_to("0000:00:04.0"), "first second");
  EXPECT_EQ(nearest_to("0000:ff:00.0"), "first second");
}

// On Grace, a NIC's main function hangs from the CPU, and its Data Direct function shares a switch with one GPU.
TEST_F(Nearness, ANicIsAsNearToAGpuAsItsDataDirectFunction) {
  for (int index = 0; index < 2; ++index) {
    const std::string above = fmt::format("pci000{0}:00/000{0}:00:00.0/000{0}:01:00.0/000{0}:02:0", index + 8);
    const std::string name = fmt::format("n{}", 1 - index);
    add_gpu(fmt::format("{}0.0/000{}:03:00.0", above, index + 8), 0);
    data_direct[name] = add_pci(fmt::format("{}1.0/000{}:04:00.0", above, index + 8), 0);
    add_port(name, {{kIpv4}}, add_pci(fmt::format("pci000{0}:00/000{0}:00:00.0/000{0}:01:00.0", 1 - index), 0));
  }
  EXPECT_EQ(nearest_to("0008:03:00.0"), "n1");
  const Distances distances = topology().from_gpu("0009:03:00.0");
  EXPECT_LT(distances[0], kRootComplexDistance);
  EXPECT_GT(distances[1], kRootComplexDistance);
}

constexpr std::string_view kCrossedTopology = R"(<system version="1">
  <cpu numaid="0" arch="x86_64">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="0000:00:10.0" class="0x030200"><gpu dev="0"/></pci>
      <pci busid="0000:00:21.0" class="0x020700"/>
    </pci>
  </cpu>
  <!-- <pci busid="0000:00:21.0"/> -->
  <cpu numaid="1">
    <pci busid="FFFF:FF:02.0">
      <pci busid="0000:00:11.0"/>
      <pci busid="0000:00:20.0"/>
    </pci>
  </cpu>
</system>)";

TEST_F(Nearness, NcclsTopologyFileOverridesSysfsHoweverItWasSaved) {
  add_flat_machine(2, 2);
  std::string from_windows = "\xef\xbb\xbf<?xml version='1.0'?>\r\n";
  for (const char letter : kCrossedTopology)
    from_windows += letter == '\n' ? "\r\n" : std::string(1, letter == '"' ? '\'' : letter);
  for (const std::string_view text : {kCrossedTopology, std::string_view(from_windows)}) {
    described = read_text(text);
    EXPECT_EQ(nearest_to("0000:00:10.0"), "n1");
    EXPECT_EQ(nearest_to(Location{.node = 1}), "n0");
    const Distances distances = topology().from_gpu("0000:00:11.0");
    EXPECT_EQ(std::pair(PciDistance{distances[0]}, PciDistance{distances[1]}),
              std::pair(PciDistance::one_switch, PciDistance::far));
  }
}

TEST_F(Nearness, ADamagedTopologyFileIsRefusedWhole) {
  for (const std::string_view text :
       {kCrossedTopology.substr(0, 200), std::string_view("<graphs/>"), std::string_view()})
    EXPECT_THROW(read_text(text), Error) << text;
  EXPECT_THROW(read_topology_file(root / "absent.xml"), Error);
}

TEST(HostMemory, NumaMapsGivesTheNodeOfNearlyAllPages) {
  const auto node_of = [](std::uint64_t address, std::uint64_t size) {
    std::istringstream lines(
        "1000 default file=/lib/N7 N0=4 kernelpagesize_kB=4\n"
        "8000 bind:1 anon=100 N0=2 N1=98\n"
        "90000 default N0=100\n"
        "f0000 default\n");
    return node_in_numa_maps(lines, address, size);
  };
  EXPECT_EQ(node_of(0x1000, 0x7000), 0);
  EXPECT_EQ(node_of(0x9000, 0x1000), 1);
  EXPECT_EQ(node_of(0x9000, 0x90000), -1);
  EXPECT_EQ(node_of(0xf0000, 0x1000), -1);
}

// A filter holds only for the thread that installs it.
TEST(HostMemory, ItsNodeIsFoundThoughMovePagesIsForbidden) {
  if (!fs::exists("/proc/self/numa_maps")) GTEST_SKIP() << "needs a kernel with NUMA";
  std::thread([] {
    std::array<sock_filter, 4> filter = {{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                          {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_move_pages},
                                          {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM},
                                          {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
    const sock_fprog program{filter.size(), filter.data()};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    ASSERT_EQ(syscall(SYS_move_pages, 0, 0, nullptr, nullptr, nullptr, 0), -1);
    const Buffer buffer = allocate_buffer(4096, {});
    EXPECT_GE(Location::of_host_memory(buffer).node, 0);
  }).join();
}

}  // namespace
}  // namespace crossdock::testing
