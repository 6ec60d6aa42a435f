#pragma once

// Where memory and devices are, by the PCIe tree and the NUMA nodes, and how far apart.

#include <cstdint>
#include <filesystem>
#include <istream>

#include "engine/memory/buffer.h"
#include "engine/rdma/nic_pairs.h"

namespace crossdock {

/// Where memory or a NIC is: at a PCI device, on a NUMA node, or unknown.
struct Location {
  std::filesystem::path pci;
  int node = -1;

  /// `pci` is the device's folder under devices/ in sysfs.
  static Location of_device(const std::filesystem::path& pci);
  /// Looks at a sample of the pages. The result has a node only if they are all on the same one.
  static Location of_host_memory(const Buffer& buffer);
};

/// Reads lines of /proc/self/numa_maps. Returns the node that has nearly all pages of the range's mappings, or -1.
int node_in_numa_maps(std::istream& lines, std::uint64_t address, std::uint64_t size);

/// What traffic between memory and a NIC must cross. `far` is the link between two NUMA nodes. The odd values are for
/// a NIC that is left to another GPU.
enum class PciDistance : std::uint8_t {
  one_switch = 0,
  several_switches = 2,
  root_complex = kRootComplexDistance,
  numa_node = 6,
  far = kFarDistance
};

PciDistance distance_between(const Location& memory, const Location& nic);

}  // namespace crossdock
