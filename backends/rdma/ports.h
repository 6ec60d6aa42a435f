#pragma once

// Lists the machine's RDMA ports from sysfs, which works even where libibverbs is not installed.

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "crossdock/info.h"
#include "engine/os/settings.h"
#include "engine/rdma/nic_pairs.h"

namespace crossdock {

/// One port. It is usable if `info.detail` is empty.
struct SysfsPort {
  RdmaPortInfo info;
  std::string device;
  std::uint8_t number = 1;
  NicAddress address;
  std::filesystem::path pci;     ///< The device's folder in sysfs. Empty for a device in software.
  std::filesystem::path folder;  ///< The port's own folder.
  std::array<std::uint8_t, 16> gid{};
  bool allowed = false;  ///< The port is usable, or would be if its link were up and it had a GID.
};

/// Returns every port, in the order of their PCI addresses. The hosts of one cluster share that order more often than
/// they share names.
std::vector<SysfsPort> find_ports(const std::filesystem::path& sysfs, const Settings& settings);

/// Returns an allowed port as it is now.
SysfsPort read_again(SysfsPort port, const Settings& settings);

/// Returns a warning for each entry of the list that allows no usable port, or that excludes no port.
std::vector<std::string> ineffective_entries(const DeviceList& list, const std::vector<SysfsPort>& ports);

}  // namespace crossdock
