#include "backends/rdma/topology.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "engine/os/text_file.h"

namespace crossdock {
namespace {

// CUDA lists only the GPUs that this process may use, so sysfs is asked for NVIDIA's display controllers.
std::set<std::string, std::less<>> gpu_addresses(const std::filesystem::path& sysfs) {
  std::set<std::string, std::less<>> addresses;
  for (const std::filesystem::path& device : os::entries_of(sysfs / "bus/pci/devices")) {
    if (os::first_line(device / "class").starts_with("0x03") && os::first_line(device / "vendor") == "0x10de")
      addresses.insert(device.filename());
  }
  return addresses;
}

}  // namespace

Topology::Topology(std::filesystem::path sysfs, PciTree described, const std::vector<NicFolders>& nics)
    : sysfs_(std::move(sysfs)), described_(std::move(described)) {
  for (const NicFolders& nic : nics) nics_.push_back({locate(nic.pci), locate(nic.data_direct)});
}

// NCCL's file may list only the first function of a NIC that has several.
Location Topology::locate(const std::filesystem::path& pci) const {
  const std::string address = pci.filename();
  for (const std::string& name : {address, address.substr(0, address.rfind('.')) + ".0"}) {
    if (const auto found = described_.find(name); found != described_.end()) return found->second;
  }
  return Location::of_device(pci);
}

Location Topology::locate_gpu(std::string_view pci_address) const {
  std::error_code absent;
  return locate(std::filesystem::canonical(sysfs_ / "bus/pci/devices" / pci_address, absent));
}

Distances Topology::from(const Location& memory) const {
  Distances distances{};
  std::ranges::transform(nics_, distances.begin(), [&](const NicLocations& nic) {
    const PciDistance own = distance_between(memory, nic.own);
    const PciDistance direct = distance_between(memory, nic.data_direct);
    return static_cast<std::uint8_t>(direct < PciDistance::root_complex ? std::min(own, direct) : own);
  });
  return distances;
}

Distances Topology::from_host_memory(const Buffer& buffer) const {
  const auto is_elsewhere = [this](const NicLocations& nic) { return nic.own.node != nics_.front().own.node; };
  return from(std::ranges::any_of(nics_, is_elsewhere) ? Location::of_host_memory(buffer) : Location{});
}

NicMask Topology::nearest_to_gpu(std::string_view pci_address) const {
  return nearest_nics(from(locate_gpu(pci_address)), first_nics(nics_.size()));
}

Distances Topology::from_gpu(std::string_view pci_address) const {
  Distances distances = from(locate_gpu(pci_address));
  const NicMask tied = nearest_nics(distances, first_nics(nics_.size()));
  auto rivals = gpu_addresses(sysfs_);
  std::erase_if(rivals, [&](const std::string& gpu) { return nearest_to_gpu(gpu) != tied; });
  if (!rivals.contains(pci_address)) return distances;

  // The GPU takes the tied NICs from `first` up to `end`. With more GPUs than NICs, neighbours share one.
  const auto ordinal = std::distance(rivals.begin(), rivals.find(pci_address));
  const auto first = ordinal * std::popcount(tied) / std::ssize(rivals);
  const auto end = std::max(first + 1, (ordinal + 1) * std::popcount(tied) / std::ssize(rivals));
  for (std::size_t nic = 0; nic < nics_.size(); ++nic) {
    const int position = std::popcount(tied & first_nics(nic));
    if ((tied & nic_bit(nic)) != 0 && (position < first || position >= end)) ++distances[nic];
  }
  return distances;
}

// Only the blocking pool's one thread calls the function.
NicSet::DistanceFunction distances_to_functions(const std::vector<NicFolders>& nics) {
  return [topology = Topology("/sys", site_topology(), nics),
          by_gpu = std::map<int, Distances>()](const Buffer& buffer) mutable {
    if (!buffer.place.on_gpu()) return topology.from_host_memory(buffer);
    const int device = buffer.place.device;
    if (!by_gpu.contains(device))
      by_gpu.emplace(device, topology.from_gpu(gpu().devices()[static_cast<std::size_t>(device)].pci_address));
    return by_gpu.at(device);
  };
}

NicSet::DistanceFunction distances_to_nics(const std::vector<std::filesystem::path>& nics) {
  std::vector<NicFolders> folders;
  for (const std::filesystem::path& pci : nics) folders.push_back({pci});
  return distances_to_functions(folders);
}

}  // namespace crossdock
