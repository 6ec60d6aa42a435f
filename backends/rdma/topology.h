#pragma once

// How far memory is from a NIC.

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace crossdock {

/// Where memory is: on a PCI device, or on a NUMA node, or nowhere in particular.
struct Site {
  std::filesystem::path pci;
  int node = -1;

  /// By the device's folder under devices/ in sysfs.
  static Site of_device(const std::filesystem::path& pci);
  static Site of_gpu(const std::filesystem::path& sysfs, std::string_view pci_address);
  /// By a sample of its pages. It has no node unless they agree.
  static Site of_host_memory(std::uint64_t address, std::uint64_t size);
};

/// What traffic between the two must cross.
enum class Nearness : std::uint8_t { one_switch = 0, several_switches = 1, root_complex = 2, numa_node = 3, far = 6 };

Nearness nearness(const Site& memory, const Site& nic);

}  // namespace crossdock
