#pragma once

// Ranks a machine's NICs for each GPU and each buffer of host memory.

#include <filesystem>
#include <string_view>
#include <vector>

#include "backends/rdma/topology_file.h"
#include "engine/rdma/nic_set.h"

namespace crossdock {

/// The folders in sysfs of one NIC's PCI functions. An empty path is unknown or absent.
struct NicFolders {
  std::filesystem::path pci;
  std::filesystem::path data_direct;
};

class Topology {
 public:
  /// Where `described` lists a device, it overrides sysfs.
  Topology(std::filesystem::path sysfs, PciTree described, const std::vector<NicFolders>& nics);

  /// GPUs that have the same nearest NICs share those out in the order of their PCI addresses, which every process of
  /// the machine sees alike.
  Distances from_gpu(std::string_view pci_address) const;
  Distances from_host_memory(const Buffer& buffer) const;
  Distances from(const Location& memory) const;

 private:
  struct NicLocations {
    Location own;
    Location data_direct;
  };

  Location locate(const std::filesystem::path& pci) const;
  Location locate_gpu(std::string_view pci_address) const;
  NicMask nearest_to_gpu(std::string_view pci_address) const;

  std::filesystem::path sysfs_;
  PciTree described_;
  std::vector<NicLocations> nics_;
};

/// Returns the distances to these NICs of this machine.
NicSet::DistanceFunction distances_to_functions(const std::vector<NicFolders>& nics);
/// The same, for NICs that have one PCI function each.
NicSet::DistanceFunction distances_to_nics(const std::vector<std::filesystem::path>& nics);

}  // namespace crossdock
