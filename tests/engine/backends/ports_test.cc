// Tests the discovery of RDMA ports, and how they are paired.

#include "tests/engine/support/made_up_sysfs.h"

namespace crossdock::testing {
namespace {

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
    lines.push_back(fmt::format("{}|{}|{}", port.info.name, port.allowed, port.info.detail));
  EXPECT_EQ(lines, (std::vector<std::string>{"a_infiniband|true|", "b_down|true|its link is down",
                                             "c_efa|false|it is neither InfiniBand nor RoCE; libfabric may drive it",
                                             "d_dual:1|false|CROSSDOCK_RDMA_DEVICES leaves it out", "d_dual:2|true|"}));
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

TEST_F(Sysfs, TheTrafficClassIsTheSettingsOrThePortsOrUcxsDefault) {
  EXPECT_EQ(port_with({{kIpv4, kV1}}).traffic_class, 0);
  EXPECT_EQ(port_with({{kIpv4}}).traffic_class, 106);
  write(root / "class/infiniband/mlx5_0/tc/1/traffic_class", "Global tclass=96");
  EXPECT_EQ(ports()[0].info.traffic_class, 96);
  settings.rdma_traffic_class = 0;
  EXPECT_EQ(ports()[0].info.traffic_class, 0);
}

TEST_F(Sysfs, ASitesGidIndexThatAPortLacksIsPassedOver) {
  settings.rdma_gid_index = 0;
  settings.site_sources["rdma_gid_index"] = "NCCL_IB_GID_INDEX=0";
  EXPECT_EQ(port_with({{kLinkLocal}, {kIpv4}}).gid_index, 0);
  EXPECT_EQ(port_with({{kGap}, {kIpv4}}).gid_index, 1);
}

TEST_F(Sysfs, APortIsReadAgainAsItIsNow) {
  add_port("mlx5_0", {{kGap}, {kGap}});
  const SysfsPort before = ports()[0];
  EXPECT_TRUE(before.allowed && !before.address.active);
  add_port("mlx5_0", {{kGap}, {kIpv4}});
  const SysfsPort after = read_again(before, settings);
  EXPECT_TRUE(after.address.active);
  EXPECT_EQ(after.info.gid_index, 1);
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
  const std::vector<NicAddress> second_down = {{"a", 1, 10}, {"b", 1, 10, false}};
  const std::vector<NicAddress> first_down = {{"a", 1, 10, false}, {"b", 1, 10}};
  EXPECT_EQ(pairs_for(second_down, first_down, {}), (Pairs{{0, 1}}));
}

}  // namespace
}  // namespace crossdock::testing
