#include "engine/os/fabrics.h"

#include <algorithm>
#include <vector>

#include "engine/os/text_file.h"

namespace crossdock::os {
namespace {

// The smallest machine with TCPX has one gVNIC for the host, and four for its GPUs.
constexpr int kFewestTcpxNics = 5;

std::vector<std::filesystem::path> sysfs_children(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> children;
  std::error_code failure;
  for (std::filesystem::directory_iterator at(folder, failure), end; !failure && at != end; at.increment(failure)) {
    children.push_back(*at);
  }
  return children;
}

std::string sysfs_value(const std::filesystem::path& file) {
  std::string line;
  std::getline(open_text(file), line);
  return line;
}

bool is_pci_device(const std::filesystem::path& folder, std::string_view vendor, std::string_view device_prefix) {
  return sysfs_value(folder / "vendor") == vendor && sysfs_value(folder / "device").starts_with(device_prefix);
}

// PCI devices are counted, and not interfaces, because a container sees only the interfaces that it was given.
bool has_tcpx_devices(const std::filesystem::path& sysfs) {
  if (!sysfs_value(sysfs / "class/dmi/id/product_name").starts_with("Google")) return false;
  const auto devices = sysfs_children(sysfs / "bus/pci/devices");
  const auto is_gvnic = [](const auto& device) { return is_pci_device(device, "0x1ae0", "0x0042"); };
  const auto is_nvidias = [](const auto& device) { return is_pci_device(device, "0x10de", ""); };
  return std::ranges::count_if(devices, is_gvnic) >= kFewestTcpxNics && std::ranges::any_of(devices, is_nvidias);
}

}  // namespace

Fabrics Fabrics::find(const std::filesystem::path& sysfs) {
  Fabrics found{.slingshot = !sysfs_children(sysfs / "class/cxi").empty(),
                .gemini = !sysfs_children(sysfs / "class/gni").empty(),
                .tcpx = has_tcpx_devices(sysfs)};
  for (const auto& device : sysfs_children(sysfs / "class/infiniband")) {
    const auto is_up = [](const auto& port) { return sysfs_value(port / "state").ends_with(": ACTIVE"); };
    if (std::ranges::none_of(sysfs_children(device / "ports"), is_up)) continue;
    found.efa |= is_pci_device(device / "device", "0x1d0f", "0xefa");
    found.rdma |= sysfs_value(device / "node_type").ends_with(": CA");
  }
  return found;
}

}  // namespace crossdock::os
