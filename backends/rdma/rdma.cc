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

std::shared_ptr<Nic> open_nic(const FoundPort& port, const Settings& settings) {
  const VerbsOptions options{port.device,
                             port.number,
                             static_cast<std::uint8_t>(port.info.gid_index),
                             static_cast<std::uint8_t>(settings.rdma_service_level),
                             static_cast<std::uint8_t>(settings.rdma_traffic_class),
                             settings.rdma_relaxed_ordering};
  std::shared_ptr<Nic> nic;
  reinterpret_cast<decltype(&crossdock_open_nic)>(os::module_entry(kVerbsModule, "crossdock_open_nic"))(options, nic);
  return nic;
}

/// Every port, with those that are usable opened.
struct Survey {
  explicit Survey(const Settings& settings) : found(find_ports(kSysfs, settings)) {
    for (FoundPort& port : found) {
      if (port.info.detail.empty() && ports.size() == kMaxNics) port.info.detail = "there are too many";
      if (!port.info.detail.empty()) continue;
      try {
        ports.push_back({open_nic(port, settings), port.address, port.info.speed_mbps * 125'000});
        sites.push_back(Site::of_device(port.pci));
      } catch (const std::runtime_error& error) {
        port.info.detail = error.what();
      }
    }
  }

  std::string obstacle() const {
    std::vector<std::string> reasons;
    for (const FoundPort& port : found) reasons.push_back(fmt::format("{}: {}", port.info.name, port.info.detail));
    return ports.empty() ? fmt::format("no RDMA port is usable ({})", fmt::join(reasons, "; ")) : "";
  }

  std::vector<FoundPort> found;
  std::vector<Port> ports;
  std::vector<Site> sites;
};

Distances measure(const Buffer& buffer, const std::vector<Site>& nics) {
  const Site memory =
      buffer.place.on_gpu()
          ? Site::of_gpu(kSysfs, gpu().devices()[static_cast<std::size_t>(buffer.place.device)].pci_address)
          : Site::of_host_memory(buffer.base, buffer.size);
  Distances distances{};
  std::ranges::transform(nics, distances.begin(),
                         [&](const Site& nic) { return static_cast<std::uint8_t>(nearness(memory, nic)); });
  return distances;
}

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
  return thorough ? Survey(settings).obstacle() : "";
}

std::unique_ptr<Backend> make_rdma(const BackendContext& context) {
  Survey survey(context.settings);
  if (survey.ports.empty()) throw Error(Fault::no_route, survey.obstacle());
  for (const std::string& line : ineffective_entries(context.settings.rdma_devices, survey.found)) {
    log(LogLevel::warning, line);
  }
  return make_nic_backend("rdma", context, std::move(survey.ports),
                          [sites = survey.sites](const Buffer& buffer) { return measure(buffer, sites); });
}

bool has_other_fabric(const Settings& settings) {
  if (has_entries("class/cxi") || has_entries("class/gni")) return true;
  if (!has_entries("class/infiniband")) return false;
  return !os::has_module(kVerbsModule) || std::ranges::any_of(find_ports(kSysfs, settings), &FoundPort::other_fabric);
}

void add_rdma_ports(const Settings& settings, Info& info) {
  for (const FoundPort& port : Survey(settings).found) {
    info.rdma_ports.emplace_back(port.info).usable = port.info.detail.empty();
  }
}

}  // namespace crossdock
