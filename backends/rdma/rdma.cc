#include "backends/rdma/rdma.h"

#include "backends/rdma/ports.h"
#include "backends/rdma/topology.h"
#include "backends/rdma/verbs.h"
#include "engine/os/log.h"
#include "engine/os/module.h"
#include "engine/os/text.h"
#include "engine/os/text_file.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock {
namespace {

constexpr const char* kSysfs = "/sys";

VerbsSource source_of(const SysfsPort& port) {
  if (!port.address.active)
    throw Error(Fault::failed, fmt::format("cannot use {}: {}", port.info.name, port.info.detail));
  return {static_cast<std::uint8_t>(port.info.gid_index), port.gid, static_cast<std::uint8_t>(port.info.traffic_class)};
}

std::shared_ptr<VerbsNic> open_nic(const SysfsPort& port, const Settings& settings) {
  const VerbsOptions options{.device = port.device,
                             .port = port.number,
                             .source = port.address.active ? std::optional(source_of(port)) : std::nullopt,
                             .find_source = [port, settings] { return source_of(read_again(port, settings)); },
                             .service_level = static_cast<std::uint8_t>(settings.rdma_service_level),
                             .pkey = settings.rdma_pkey,
                             .pkey_index = settings.rdma_pkey_index,
                             .relaxed_ordering = settings.rdma_relaxed_ordering,
                             .retry_timeout = settings.rdma_retry_timeout};
  std::shared_ptr<VerbsNic> nic;
  reinterpret_cast<decltype(&crossdock_open_nic)>(os::module_entry(kVerbsModule, "crossdock_open_nic"))(options, nic);
  return nic;
}

Port engine_port(const std::shared_ptr<VerbsNic>& nic, const SysfsPort& found, const Settings& settings) {
  Port port{nic, found.address, found.info.speed_mbps * 125'000, nic->event_descriptor()};
  if (found.address.active) return port;
  port.read_events = [nic, found, settings] {
    nic->read_events();
    const SysfsPort now = read_again(found, settings);
    return now.address.active ? std::optional(engine_port(nic, now, settings)) : std::nullopt;
  };
  return port;
}

/// Lists every port, and opens those that are usable or may become so.
struct OpenedPorts {
  explicit OpenedPorts(const Settings& settings) : found(find_ports(kSysfs, settings)) {
    // A port that is down gets only such room as the active ones leave.
    auto room = static_cast<std::ptrdiff_t>(kMaxNics) -
                std::ranges::count_if(found, [](const SysfsPort& port) { return port.address.active; });
    for (SysfsPort& port : found) {
      if (!port.allowed || (!port.address.active && room-- <= 0)) continue;
      try {
        if (ports.size() == kMaxNics) throw Error(Fault::limit_exceeded, "there are too many");
        const std::shared_ptr<VerbsNic> nic = open_nic(port, settings);
        const std::string direct = nic->data_direct_folder();
        ports.push_back(engine_port(nic, port, settings));
        folders.push_back({port.pci, direct.empty() ? "" : kSysfs + direct});
      } catch (const std::runtime_error& error) {
        if (port.address.active) port.info.detail = error.what();
      }
    }
  }

  /// Empty if some port is usable.
  std::string unavailable_reason() const {
    std::vector<std::string> reasons;
    for (const SysfsPort& port : found) {
      if (port.info.detail.empty()) return {};
      reasons.push_back(fmt::format("{}: {}", port.info.name, port.info.detail));
    }
    return fmt::format("no RDMA port is usable ({})", fmt::join(reasons, "; "));
  }

  std::vector<SysfsPort> found;
  std::vector<Port> ports;
  std::vector<NicFolders> folders;  ///< In the order of `ports`.
};

}  // namespace

std::string rdma_unavailable_reason(const Settings& settings, bool thorough) {
  if (os::entries_of(std::filesystem::path(kSysfs) / "class/infiniband").empty()) {
    const bool listed = !settings.rdma_devices.entries.empty() && !settings.site_sources.contains("rdma_devices");
    return fmt::format("this machine has no RDMA device{}", listed ? " for CROSSDOCK_RDMA_DEVICES to choose" : "");
  }
  if (!os::has_module(kVerbsModule))
    return "crossdock was built without libibverbs; install its headers (libibverbs-dev), and then crossdock again";
  return thorough ? OpenedPorts(settings).unavailable_reason() : "";
}

std::unique_ptr<Backend> make_rdma(const BackendContext& context) {
  OpenedPorts opened(context.settings);
  if (const std::string reason = opened.unavailable_reason(); !reason.empty()) throw Error(Fault::no_route, reason);
  if (!context.settings.site_sources.contains("rdma_devices")) {
    for (const std::string& line : ineffective_entries(context.settings.rdma_devices, opened.found)) {
      log(LogLevel::warning, line);
    }
  }
  return make_nic_backend("rdma", context, std::move(opened.ports), distances_to_functions(opened.folders));
}

void add_rdma_ports(const Settings& settings, Info& info) {
  for (const SysfsPort& port : OpenedPorts(settings).found) {
    info.rdma_ports.emplace_back(port.info).usable = port.info.detail.empty();
  }
}

}  // namespace crossdock
