#include "backends/rdma/ports.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

#include "engine/os/text.h"
#include "engine/os/text_file.h"

namespace crossdock {
namespace {

namespace fs = std::filesystem;

// UCX's class for RoCE v2. It is DSCP 26 with ECN, which most fabrics map to their lossless queue.
constexpr unsigned kDefaultTrafficClass = 106;

/// The values travel on the wire.
enum class Family : std::uint8_t { infiniband = 1, roce_v1 = 2, roce_v2_ipv4 = 3, roce_v2_ipv6 = 4 };

struct Gid {
  unsigned index = 0;
  in6_addr bytes{};
  bool version_2 = false;

  bool is_ipv4() const { return IN6_IS_ADDR_V4MAPPED(&bytes); }
  bool is_link_local() const {
    return is_ipv4() ? bytes.s6_addr[12] == 169 && bytes.s6_addr[13] == 254 : IN6_IS_ADDR_LINKLOCAL(&bytes);
  }
  /// A smaller rank is better. Only RoCE v2 with a routable address can cross a router.
  auto rank() const { return std::tuple(!version_2, is_link_local(), !is_ipv4(), index); }
};

// The GID table has gaps. An unused entry is all zeros, or has only the default prefix.
std::vector<Gid> gids_of(const fs::path& port) {
  std::vector<Gid> gids;
  for (const fs::path& file : os::entries_of(port / "gids")) {
    Gid gid{os::leading_number<unsigned>(file.filename().native())};
    if (gid.index > 255 || inet_pton(AF_INET6, os::first_line(file).c_str(), &gid.bytes) != 1) continue;
    const bool has_host = std::ranges::any_of(std::span(gid.bytes.s6_addr).last(8), std::identity());
    if (!has_host && (gid.is_link_local() || IN6_IS_ADDR_UNSPECIFIED(&gid.bytes))) continue;
    gid.version_2 = os::first_line(port / "gid_attrs/types" / file.filename()) == "RoCE v2";
    gids.push_back(gid);
  }
  return gids;
}

// NVIDIA's driver shows here the class that an administrator has set for the whole port.
std::optional<unsigned> port_traffic_class(const fs::path& port) {
  constexpr std::string_view kLabel = "Global tclass=";
  const std::string line = os::first_line(port.parent_path().parent_path() / "tc" / port.filename() / "traffic_class");
  return line.starts_with(kLabel) ? std::optional(os::leading_number<std::uint8_t>(line.substr(kLabel.size())))
                                  : std::nullopt;
}

// Stores the best GID in `port`. Returns the reason if there is none, and otherwise nothing.
std::string choose_gid(const fs::path& folder, const Settings& settings, SysfsPort& port) {
  std::vector<Gid> gids = gids_of(folder);
  // A site's index often comes with a container's image, and the container may see another table.
  const bool is_absent_default =
      settings.site_sources.contains("rdma_gid_index") &&
      std::ranges::none_of(gids, [&](const Gid& gid) { return gid.index == settings.rdma_gid_index; });
  if (settings.rdma_gid_index && !is_absent_default) {
    std::erase_if(gids, [&](const Gid& gid) { return gid.index != *settings.rdma_gid_index; });
    if (gids.empty())
      return fmt::format("it has no GID at index {}, which CROSSDOCK_RDMA_GID_INDEX names", *settings.rdma_gid_index);
  }
  if (gids.empty()) return "it has no GID here; give its interface an address, in this network namespace";
  const bool infiniband = port.info.link_layer == "InfiniBand";
  const Gid gid = infiniband ? std::ranges::min(gids, {}, &Gid::index) : std::ranges::min(gids, {}, &Gid::rank);

  std::array<char, INET6_ADDRSTRLEN> text{};
  port.info.gid = inet_ntop(AF_INET6, &gid.bytes, text.data(), text.size());
  port.info.gid_index = gid.index;
  std::ranges::copy(gid.bytes.s6_addr, port.gid.begin());
  port.info.traffic_class = static_cast<unsigned>(settings.rdma_traffic_class.value_or(
      !infiniband && gid.version_2 ? port_traffic_class(folder).value_or(kDefaultTrafficClass) : 0));
  const Family ethernet =
      !gid.version_2 ? Family::roce_v1 : (gid.is_ipv4() ? Family::roce_v2_ipv4 : Family::roce_v2_ipv6);
  port.address.family = static_cast<std::uint8_t>(infiniband ? Family::infiniband : ethernet);
  // Sysfs doesn't give the subnet's prefix, so this guesses /24 or /64. A wrong guess only changes which NICs are
  // paired.
  gid.is_ipv4() ? std::memcpy(&port.address.network, gid.bytes.s6_addr + 12, 3)
                : std::memcpy(&port.address.network, gid.bytes.s6_addr, 8);
  return {};
}

std::uint64_t speed_of(const fs::path& port) {
  return static_cast<std::uint64_t>(1000 * os::leading_number<double>(os::first_line(port / "rate")));
}

std::string state_reason(const fs::path& folder, const Settings& settings, SysfsPort& port) {
  return os::first_line(folder / "state").ends_with(": ACTIVE") ? choose_gid(folder, settings, port)
                                                                : "its link is down";
}

std::string unusable_reason(const fs::path& device, const fs::path& folder, const Settings& settings,
                            std::span<const std::string> devices, SysfsPort& port) {
  const bool known_layer = port.info.link_layer == "InfiniBand" || port.info.link_layer == "Ethernet";
  if (!os::first_line(device / "node_type").ends_with(": CA") || !known_layer)
    return "it is neither InfiniBand nor RoCE; libfabric may drive it";
  if (!settings.rdma_devices.allows(port.device, port.number, devices)) {
    const auto site = settings.site_sources.find("rdma_devices");
    return fmt::format("{} leaves it out",
                       site == settings.site_sources.end() ? "CROSSDOCK_RDMA_DEVICES" : printable(site->second));
  }
  port.allowed = true;
  return state_reason(folder, settings, port);
}

}  // namespace

std::vector<SysfsPort> find_ports(const fs::path& sysfs, const Settings& settings) {
  std::vector<SysfsPort> ports;
  std::vector<std::string> devices;
  for (const fs::path& device : os::entries_of(sysfs / "class/infiniband")) devices.push_back(device.filename());
  for (const std::string& name : devices) {
    const fs::path device = sysfs / "class/infiniband" / name;
    const std::vector<fs::path> folders = os::entries_of(device / "ports");
    for (const fs::path& folder : folders) {
      SysfsPort& port = ports.emplace_back();
      port.folder = folder;
      port.device = name;
      port.number = os::leading_number<std::uint8_t>(folder.filename().native());
      port.address.name = port.info.name =
          folders.size() == 1 ? port.device : fmt::format("{}:{}", port.device, unsigned{port.number});
      std::error_code absent;
      port.pci = fs::canonical(device / "device", absent);
      port.info.link_layer = os::first_line(folder / "link_layer");
      port.info.speed_mbps = speed_of(folder);
      port.info.detail = unusable_reason(device, folder, settings, devices, port);
      port.address.active = port.info.detail.empty();
    }
  }
  std::ranges::sort(ports, {},
                    [](const SysfsPort& port) { return std::tuple(port.pci.filename(), port.device, port.number); });
  return ports;
}

SysfsPort read_again(SysfsPort port, const Settings& settings) {
  port.info.speed_mbps = speed_of(port.folder);
  port.info.detail = state_reason(port.folder, settings, port);
  port.address.active = port.info.detail.empty();
  return port;
}

std::vector<std::string> ineffective_entries(const DeviceList& list, const std::vector<SysfsPort>& ports) {
  std::vector<std::string> devices;
  for (const SysfsPort& port : ports) devices.push_back(port.device);
  std::vector<std::string> lines;
  for (const DeviceList::Entry& entry : list.entries) {
    std::string reason = "there is no such port";
    for (const SysfsPort& port : ports) {
      if (reason.empty() || !list.matches(entry, port.device, port.number, devices)) continue;
      reason = list.excludes ? "" : port.info.detail;
    }
    if (!reason.empty())
      lines.push_back(fmt::format("'{}' in CROSSDOCK_RDMA_DEVICES isn't used: {}", entry.text(), reason));
  }
  return lines;
}

}  // namespace crossdock
