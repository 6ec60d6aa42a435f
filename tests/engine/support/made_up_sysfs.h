#pragma once

// A fixture that builds sysfs trees which are modelled on real servers.

#include <gtest/gtest.h>

#include <fstream>

#include "backends/rdma/ports.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::testing {

namespace fs = std::filesystem;

struct GidEntry {
  std::string address;
  std::string type = "RoCE v2";
};

inline constexpr const char* kGap = "0000:0000:0000:0000:0000:0000:0000:0000";
inline constexpr const char* kLinkLocal = "fe80:0000:0000:0000:0e42:a1ff:fe4b:0001";
inline constexpr const char* kIpv4 = "0000:0000:0000:0000:0000:ffff:c000:0201";
inline constexpr const char* kIpv4LinkLocal = "0000:0000:0000:0000:0000:ffff:a9fe:0101";
inline constexpr const char* kIpv6 = "2001:0db8:0000:0001:0000:0000:0000:0007";
inline constexpr const char* kV1 = "IB/RoCE v1";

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

  const fs::path root = fs::canonical(::testing::TempDir()) / fmt::format("pci-sysfs-{}", os::random<std::uint64_t>());
  Settings settings{};
};

}  // namespace crossdock::testing
