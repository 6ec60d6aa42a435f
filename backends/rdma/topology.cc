#include "backends/rdma/topology.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "backends/rdma/ports.h"

namespace crossdock {

Location Location::of_device(const std::filesystem::path& pci) {
  Location location{pci};
  const std::string node = pci.empty() ? "" : first_line(pci / "numa_node");
  std::from_chars(node.data(), node.data() + node.size(), location.node);
  return location;
}

Location Location::of_gpu(const std::filesystem::path& sysfs, std::string_view pci_address) {
  std::error_code absent;
  return of_device(std::filesystem::canonical(sysfs / "bus/pci/devices" / pci_address, absent));
}

Location Location::of_host_memory(std::uint64_t address, std::uint64_t size) {
  std::array<std::uint64_t, 16> pages{};
  std::array<int, pages.size()> nodes{};
  for (std::size_t index = 0; index < pages.size(); ++index) pages[index] = address + size / pages.size() * index;
  // With no target nodes, move_pages only reports where the pages are.
  const bool known = syscall(SYS_move_pages, 0, pages.size(), pages.data(), nullptr, nodes.data(), 0) == 0;
  return {.node = known && std::ranges::count(nodes, nodes[0]) == std::ssize(nodes) ? std::max(nodes[0], -1) : -1};
}

// A device's path in sysfs runs from the host bridge (pci0000:00) through a root port, and then through two ports of
// each switch.
PciDistance distance_between(const Location& memory, const Location& nic) {
  const auto [ours, theirs] = std::mismatch(memory.pci.begin(), memory.pci.end(), nic.pci.begin(), nic.pci.end());
  const auto bridge = std::find_if(memory.pci.begin(), ours, [](const auto& part) {
    return part.native().starts_with("pci") && part.native().find(':') != std::string::npos;
  });
  const auto shared = std::distance(bridge, ours);
  if (shared >= 2) {
    const bool adjacent = std::distance(ours, memory.pci.end()) <= 2 && std::distance(theirs, nic.pci.end()) <= 2;
    return adjacent ? PciDistance::one_switch : PciDistance::several_switches;
  }
  if (shared == 1) return PciDistance::root_complex;
  return memory.node < 0 || nic.node < 0 || memory.node == nic.node ? PciDistance::numa_node : PciDistance::far;
}

NicSet::DistanceFunction distances_to_nics(const std::vector<std::filesystem::path>& nics) {
  std::vector<Location> locations;
  for (const auto& pci : nics) locations.push_back(Location::of_device(pci));
  return [locations](const Buffer& buffer) {
    const Location memory =
        buffer.place.on_gpu()
            ? Location::of_gpu("/sys", gpu().devices()[static_cast<std::size_t>(buffer.place.device)].pci_address)
            : Location::of_host_memory(buffer.base, buffer.size);
    Distances distances{};
    std::ranges::transform(locations, distances.begin(), [&](const Location& nic) {
      return static_cast<std::uint8_t>(distance_between(memory, nic));
    });
    return distances;
  };
}

}  // namespace crossdock
