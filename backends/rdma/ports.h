#pragma once

// The machine's RDMA ports, as sysfs tells of them.

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "crossdock/info.h"
#include "engine/os/settings.h"
#include "engine/rdma/nic_pairs.h"

namespace crossdock {

struct FoundPort {
  RdmaPortInfo info;
  std::string device;
  std::uint8_t number = 1;
  NicAddress address;
  std::filesystem::path pci;  ///< Empty for a device in software.
  bool other_fabric = false;  ///< It is up, but has no reliable connections.
};

/// All of them, in the order of their PCI addresses, which the hosts of one cluster share more often than names.
std::vector<FoundPort> find_ports(const std::filesystem::path& sysfs, const Settings& settings);

/// A warning for each entry that allows no usable port, or excludes none.
std::vector<std::string> ineffective_entries(const DeviceList& list, const std::vector<FoundPort>& ports);

/// The first line of a file; empty if it can't be read.
std::string first_line(const std::filesystem::path& file);

}  // namespace crossdock
