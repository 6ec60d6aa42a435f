#include "backends/rdma/rdma.h"

#include "backends/rdma/ports.h"
#include "backends/rdma/topology.h"
#include "backends/rdma/verbs.h"
#include "engine/os/log.h"
#include "engine/os/module.h"
#include "engine/os/text.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock {
namespace {

constexpr const char* kSysfs = "/sys";

std::shared_ptr<Nic> open_nic(const SysfsPort& port, const Settings& settings) {
  const VerbsOptions options{port.device,
                             port.number,
                             static_cast<std::uint8_t>(port.info.gid_index),
                             static_cast<std::uint8_t>(settings.rdma_service_level),
                             static_cast<std::uint8_t>(settings.rdma_traffic_class.value_or(0)),
                             settings.rdma_relaxed_ordering};
  std::shared_ptr<Nic> nic;
  reinterpret_cast<decltype(&crossdock_open_nic)>(os::module_entry(kVerbsModule, "crossdock_open_nic"))(options, nic);
  return nic;
}

/// Lists every port, and opens those that are usable.
struct OpenedPorts {
  explicit OpenedPorts(const Settings& settings) : found(find_ports(kSysfs, settings)) {
    for (SysfsPort& port : found) {
      if (port.info.detail.empty() && ports.size() == kMaxNics) port.info.detail = "there are too many";
      if (!port.info.detail.empty()) continue;
      try {
        ports.push_back({open_nic(port, settings), port.address, port.info.speed_mbps * 125'000});
        locations.push_back(port.pci);
      } catch (const std::runtime_error& error) {
        port.info.detail = error.what();
      }
    }
  }

  std::string unavailable_reason() const {
    std::vector<std::string> reasons;
    for (const SysfsPort& port : found) reasons.push_back(fmt::format("{}: {}", port.info.name, port.info.detail));
    return ports.empty() ? fmt::format("no RDMA port is usable ({})", fmt::join(reasons, "; ")) : "";
  }

  std::vector<SysfsPort> found;
  std::vector<Port> ports;
  std::vector<std::filesystem::path> locations;  ///< In the order of `ports`.
};

bool has_entries(const std::filesystem::path& folder) {
  std::error_code absent;
  return !std::filesystem::is_empty(kSysfs / folder, absent) && !absent;
}

}  // namespace

std::string rdma_unavailable_reason(const Settings& settings, bool thorough) {
  if (!has_entries("class/infiniband")) {
    const bool listed = !settings.rdma_devices.entries.empty();
    return fmt::format("this machine has no RDMA device{}", listed ? " for CROSSDOCK_RDMA_DEVICES to choose" : "");
  }
  if (!os::has_module(kVerbsModule))
    return "crossdock was built without libibverbs; install its headers (libibverbs-dev), and then crossdock again";
  return thorough ? OpenedPorts(settings).unavailable_reason() : "";
}

std::unique_ptr<Backend> make_rdma(const BackendContext& context) {
  OpenedPorts opened(context.settings);
  if (opened.ports.empty()) throw Error(Fault::no_route, opened.unavailable_reason());
  for (const std::string& line : ineffective_entries(context.settings.rdma_devices, opened.found)) {
    log(LogLevel::warning, line);
  }
  return make_nic_backend("rdma", context, std::move(opened.ports), distances_to_nics(opened.locations));
}

bool has_other_fabric(const Settings& settings) {
  if (has_entries("class/cxi") || has_entries("class/gni")) return true;
  if (!has_entries("class/infiniband")) return false;
  return !os::has_module(kVerbsModule) || std::ranges::any_of(find_ports(kSysfs, settings), &SysfsPort::other_fabric);
}

void add_rdma_ports(const Settings& settings, Info& info) {
  for (const SysfsPort& port : OpenedPorts(settings).found) {
    info.rdma_ports.emplace_back(port.info).usable = port.info.detail.empty();
  }
}

}  // namespace crossdock
