#include "engine/os/fabrics.h"

#include <algorithm>

#include "engine/os/text_file.h"

namespace crossdock::os {
namespace {

// The smallest machine with TCPX has one gVNIC for the host, and four for its GPUs.
constexpr int kFewestTcpxNics = 5;

bool is_pci_device(const std::filesystem::path& folder, std::string_view vendor, std::string_view device_prefix) {
  return first_line(folder / "vendor") == vendor && first_line(folder / "device").starts_with(device_prefix);
}

// PCI devices are counted, and not interfaces, because a container sees only the interfaces that it was given.
bool has_tcpx_devices(const std::filesystem::path& sysfs) {
  if (!first_line(sysfs / "class/dmi/id/product_name").starts_with("Google")) return false;
  const auto devices = entries_of(sysfs / "bus/pci/devices");
  const auto is_gvnic = [](const auto& device) { return is_pci_device(device, "0x1ae0", "0x0042"); };
  const auto is_nvidias = [](const auto& device) { return is_pci_device(device, "0x10de", ""); };
  return std::ranges::count_if(devices, is_gvnic) >= kFewestTcpxNics && std::ranges::any_of(devices, is_nvidias);
}

}  // namespace

Fabrics Fabrics::find(const std::filesystem::path& sysfs) {
  Fabrics found{.slingshot = !entries_of(sysfs / "class/cxi").empty(),
                .gemini = !entries_of(sysfs / "class/gni").empty(),
                .tcpx = has_tcpx_devices(sysfs)};
  for (const auto& device : entries_of(sysfs / "class/infiniband")) {
    const auto is_up = [](const auto& port) { return first_line(port / "state").ends_with(": ACTIVE"); };
    if (std::ranges::none_of(entries_of(device / "ports"), is_up)) continue;
    found.efa |= is_pci_device(device / "device", "0x1d0f", "0xefa");
    found.rdma |= first_line(device / "node_type").ends_with(": CA");
  }
  return found;
}

}  // namespace crossdock::os
