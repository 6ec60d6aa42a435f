// Tests the discovery of RDMA ports and of their distances, in sysfs trees that are modelled on real servers.

#include "backends/rdma/ports.h"

#include <gtest/gtest.h>

#include <fstream>

#include "backends/rdma/topology.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

namespace fs = std::filesystem;

struct GidEntry {
  std::string address;
  std::string type = "RoCE v2";
};

constexpr const char* kGap = "0000:0000:0000:0000:0000:0000:0000:0000";
constexpr const char* kLinkLocal = "fe80:0000:0000:0000:0e42:a1ff:fe4b:0001";
constexpr const char* kIpv4 = "0000:0000:0000:0000:0000:ffff:c000:0201";
constexpr const char* kIpv4LinkLocal = "0000:0000:0000:0000:0000:ffff:a9fe:0101";
constexpr const char* kIpv6 = "2001:0db8:0000:0001:0000:0000:0000:0007";
constexpr const char* kV1 = "IB/RoCE v1";

class Sysfs : public ::testing::Test {
 protected:
  ~Sysfs() override {
    std::error_code ignored;
    fs::remove_all(root, ignored);
  }

  static void write(const fs::path& file, std::string_view line) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
  }

  /// Adds a PCI device, whose path starts at a host bridge. Returns the device's folder.
  fs::path add_pci(const fs::path& path, int node) const {
    fs::path folder = root / "devices" / path;
    write(folder / "numa_node", fmt::to_string(node));
    fs::create_directories(root / "bus/pci/devices");
    fs::create_directory_symlink(folder, root / "bus/pci/devices" / path.filename());
    return folder;
  }

  /// Returns the port's folder.
  fs::path add_port(const std::string& device, const std::vector<GidEntry>& gids, const fs::path& pci = {},
                    int number = 1) const {
    const fs::path folder = root / "class/infiniband" / device;
    fs::path port = folder / "ports" / fmt::to_string(number);
    write(folder / "node_type", "1: CA");
    write(port / "state", "4: ACTIVE");
    write(port / "link_layer", "Ethernet");
    write(port / "rate", "400 Gb/sec (4X NDR)");
    for (std::size_t index = 0; index < gids.size(); ++index) {
      write(port / "gids" / fmt::to_string(index), gids[index].address);
      if (gids[index].address != kGap) write(port / "gid_attrs/types" / fmt::to_string(index), gids[index].type);
    }
    if (!pci.empty()) fs::create_directory_symlink(pci, folder / "device");
    return port;
  }

  std::vector<SysfsPort> ports() const { return find_ports(root, settings); }

  RdmaPortInfo port_with(const std::vector<GidEntry>& gids) const {
    fs::remove_all(root);
    add_port("mlx5_0", gids);
    return ports().at(0).info;
  }

  /// Returns the names of the ports that are nearest to the memory.
  std::string nearest_to(const Location& memory) const {
    std::map<PciDistance, std::vector<std::string>> names;
    for (const SysfsPort& port : ports())
      names[distance_between(memory, Location::of_device(port.pci))].push_back(port.info.name);
    return fmt::format("{}", fmt::join(names.begin()->second, " "));
  }
  std::string nearest_to(std::string_view gpu) const { return nearest_to(Location::of_gpu(root, gpu)); }

  const fs::path root = fs::canonical(::testing::TempDir()) / fmt::format("pci-sysfs-{}", os::random<std::uint64_t>());
  Settings settings{};
};

TEST_F(Sysfs, TheGidIsARoutableOneOfRoceV2) {
  EXPECT_EQ(port_with({{kLinkLocal, kV1}, {kLinkLocal}, {kIpv4, kV1}, {kIpv4}}).gid_index, 3);
  EXPECT_EQ(port_with({{kLinkLocal, kV1}, {kLinkLocal}, {kIpv6, kV1}, {kIpv6}}).gid, "2001:db8:0:1::7");
  EXPECT_EQ(port_with({{kIpv4LinkLocal}, {kIpv6}}).gid_index, 1);
  EXPECT_EQ(port_with({{kLinkLocal, kV1}, {kLinkLocal}}).gid_index, 1);
  std::vector<GidEntry> with_gaps(12, {kGap});  // A container sees a table like this.
  with_gaps[2] = {kLinkLocal};
  with_gaps[11] = {kIpv4};
  EXPECT_EQ(port_with(with_gaps).gid_index, 11);
  EXPECT_TRUE(port_with({{kGap}, {"fe80:0000:0000:0000:0000:0000:0000:0000"}}).detail.starts_with("it has no GID"));
}

TEST_F(Sysfs, AGidThatIsSetIsUsedOrNamedAsMissing) {
  settings.rdma_gid_index = 0;
  EXPECT_EQ(port_with({{kLinkLocal, kV1}, {kIpv4}}).gid_index, 0);
  EXPECT_NE(port_with({{kGap}, {kIpv4}}).detail.find("CROSSDOCK_RDMA_GID_INDEX"), std::string::npos);
}

TEST_F(Sysfs, EachPortThatIsNotUsedSaysWhy) {
  write(add_port("a_infiniband", {{kLinkLocal, kV1}}) / "link_layer", "InfiniBand");
  write(add_port("b_down", {{kIpv4}}) / "state", "1: DOWN");
  write(add_port("c_efa", {{kLinkLocal}}).parent_path().parent_path() / "node_type", "7: unspecified");
  add_port("d_dual", {{kIpv4}}, {}, 1);
  add_port("d_dual", {{kIpv4}}, {}, 2);
  settings.rdma_devices = DeviceList::parse("a_infiniband,b_down,d_dual:2").value();
  std::vector<std::string> lines;
  for (const SysfsPort& port : ports())
    lines.push_back(fmt::format("{}|{}|{}", port.info.name, port.other_fabric, port.info.detail));
  EXPECT_EQ(lines,
            (std::vector<std::string>{"a_infiniband|false|", "b_down|false|its link is down",
                                      "c_efa|true|it is neither InfiniBand nor RoCE; ucx or nccl may drive it",
                                      "d_dual:1|false|CROSSDOCK_RDMA_DEVICES leaves it out", "d_dual:2|false|"}));
  EXPECT_EQ(ports()[0].info.speed_mbps, 400'000);
  EXPECT_NE(ports()[0].address.family, ports()[4].address.family);
}

TEST_F(Sysfs, ADeviceListMeansWhatItDoesToNccl) {
  for (const char* device : {"mlx5_0", "mlx5_1", "mlx5_10", "rocep4s0"}) add_port(device, {{kIpv4}});
  add_port("mlx5_0", {{kIpv4}}, {}, 2);
  const std::map<std::string, std::string> expected = {{"all", "mlx5_0:1 mlx5_0:2 mlx5_1 mlx5_10 rocep4s0"},
                                                       {"mlx5", "mlx5_0:1 mlx5_0:2 mlx5_1 mlx5_10"},
                                                       {"mlx5:2", "mlx5_0:2"},
                                                       {"mlx5_1", "mlx5_1"},
                                                       {"=mlx5_0:1", "mlx5_0:1"},
                                                       {"=mlx5", ""},
                                                       {"^mlx5", "rocep4s0"},
                                                       {"^mlx5_1,roce", "mlx5_0:1 mlx5_0:2"},
                                                       {"^=mlx5_1,mlx5_0:2", "mlx5_0:1 mlx5_10 rocep4s0"},
                                                       {"^mlx5_0,^mlx5_1", "rocep4s0"},
                                                       {"=mlx5_0:2:0:1,mlx5_1::1", "mlx5_0:2 mlx5_1"},
                                                       {"' = MLX5_1 , RoCEp4s0, '", "mlx5_1 rocep4s0"}};
  for (const auto& [text, names] : expected) {
    settings = Settings::from_environment({{"rdma_devices", text}});
    std::vector<std::string> usable;
    for (const SysfsPort& port : ports()) {
      if (port.info.detail.empty()) usable.push_back(port.info.name);
    }
    EXPECT_EQ(fmt::format("{}", fmt::join(usable, " ")), names) << text;
  }
}

TEST_F(Sysfs, AnEntryThatHasNoEffectIsWarnedOf) {
  add_port("mlx5_0", {{kIpv4}});
  write(add_port("mlx5_1", {{kIpv4}}) / "state", "1: DOWN");
  const auto warnings = [&](std::string_view text) {
    settings.rdma_devices = DeviceList::parse(text).value();
    return fmt::format("{}", fmt::join(ineffective_entries(settings.rdma_devices, ports()), "; "));
  };
  EXPECT_EQ(warnings("mlx5"), "");
  EXPECT_EQ(warnings("^mlx5_1"), "");
  EXPECT_EQ(warnings("mlx5_0,mlx5_1"), "'mlx5_1' in CROSSDOCK_RDMA_DEVICES isn't used: its link is down");
  EXPECT_EQ(warnings("^mlx5_0:2"), "'mlx5_0:2' in CROSSDOCK_RDMA_DEVICES isn't used: there is no such port");
}

// The server has two sockets. Each socket has a switch with two more below it, and each of those has a GPU and a NIC.
TEST_F(Sysfs, OnAServerWithSwitchesEachGpuHasItsOwnNic) {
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
  const auto distance_to = [&](std::size_t port) {
    return distance_between(Location::of_gpu(root, "0000:c0:00.0"), Location::of_device(ports()[port].pci));
  };
  EXPECT_EQ(distance_to(1), PciDistance::several_switches);
  EXPECT_EQ(distance_to(2), PciDistance::far);
}

TEST_F(Sysfs, WithoutSwitchesTheRootComplexAndThenTheNodeDecide) {
  add_pci("pci0000:00/0000:00:01.0/0000:01:00.0", 0);
  add_pci("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 1);
  add_port("same_root", {{kIpv4}}, add_pci("pci0000:00/0000:00:03.0/0000:02:00.0", 0));
  add_port("node_0", {{kIpv4}}, add_pci("pci0000:40/0000:40:01.0/0000:41:00.0", 0));
  add_port("node_1", {{kIpv4}}, add_pci("pci0000:80/0000:80:01.0/0000:81:00.0", 1));
  EXPECT_EQ(nearest_to("0000:01:00.0"), "same_root");
  EXPECT_EQ(nearest_to("0000:c1:00.0"), "node_1");
}

TEST_F(Sysfs, InAVirtualMachineThatHidesItsTopologyEveryNicIsUsed) {
  add_pci("pci0000:00/0000:00:04.0", -1);
  add_port("first", {{kIpv4}}, add_pci("pci0000:00/0000:00:05.0", -1));
  add_port("second", {{kIpv4}}, add_pci("pci0000:00/0000:00:06.0", -1));
  EXPECT_EQ(nearest_to("0000:00:04.0"), "first second");
  EXPECT_EQ(nearest_to("0000:ff:00.0"), "first second");
}

TEST(NicPairs, NicsArePairedWithinTheirNetworkAndFamily) {
  using Pairs = std::set<NicPair>;
  const std::vector<NicAddress> ours = {{"a", 1, 10}, {"b", 1, 20}};
  const std::vector<NicAddress> swapped = {{"b", 1, 20}, {"a", 1, 10}};
  EXPECT_EQ(pairs_for(ours, swapped, {}), (Pairs{{0, 1}, {1, 0}}));
  EXPECT_EQ(pairs_for(ours, std::vector<NicAddress>{{"routed", 1, 30}}, {}), (Pairs{{0, 0}, {1, 0}}));
  EXPECT_EQ(pairs_for(ours, std::vector<NicAddress>{{"other kind", 2, 10}}, {}), Pairs{});
  // The two nearest NICs are paired too, though only a spine switch connects their networks.
  EXPECT_EQ(pairs_for(ours, ours, {{0, 3}, {3, 0}}), (Pairs{{0, 0}, {0, 1}, {1, 1}}));
}

}  // namespace
}  // namespace crossdock
