#pragma once

// Measures how far memory is from a NIC, by the PCIe tree and the NUMA nodes.

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include "engine/rdma/nic_set.h"

namespace crossdock {

/// Where memory or a NIC is: at a PCI device, on a NUMA node, or unknown.
struct Location {
  std::filesystem::path pci;
  int node = -1;

  /// `pci` is the device's folder under devices/ in sysfs.
  static Location of_device(const std::filesystem::path& pci);
  static Location of_gpu(const std::filesystem::path& sysfs, std::string_view pci_address);
  /// Looks at a sample of the pages. The result has a node only if they are all on the same one.
  static Location of_host_memory(std::uint64_t address, std::uint64_t size);
};

/// What traffic between memory and a NIC must cross. `far` is the link between two NUMA nodes.
enum class PciDistance : std::uint8_t {
  one_switch = 0,
  several_switches = 1,
  root_complex = 2,
  numa_node = 3,
  far = 6
};

PciDistance distance_between(const Location& memory, const Location& nic);

/// Returns the distances to this machine's NICs that have these PCI folders in sysfs. An empty path is unknown.
NicSet::DistanceFunction distances_to_nics(const std::vector<std::filesystem::path>& nics);

}  // namespace crossdock
