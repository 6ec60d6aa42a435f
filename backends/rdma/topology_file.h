#pragma once

// Reads NCCL's topology file, in which a cloud describes the PCIe tree that its virtual machines hide.

#include <map>
#include <string>

#include "backends/rdma/location.h"

namespace crossdock {

/// Where each device is, by its PCI address in lower case.
using PciTree = std::map<std::string, Location, std::less<>>;

/// Throws Error if the file can't be read, isn't XML, or lists no device.
PciTree read_topology_file(const std::string& path);

/// Returns the tree of the file that NCCL would read. It is empty if there is none, or after a warning.
PciTree site_topology();

}  // namespace crossdock
