#include "engine/os/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/route.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <tuple>

#include "engine/os/text_file.h"

namespace crossdock::os {
namespace {

// Container runtimes and hypervisors make interfaces with these names. Other hosts seldom reach their addresses.
constexpr auto kHostLocalPrefixes =
    std::to_array<std::string_view>({"br-", "cali", "cilium", "cni", "docker", "flannel", "kube-", "lxc", "lxd",
                                     "nodelocaldns", "podman", "tunl", "veth", "virbr"});

/// The lowest metric of a default route, for each interface that has one.
struct DefaultRoutes {
  void add(const std::string& name, unsigned flags, std::uint64_t metric) {
    if ((flags & RTF_REJECT) != 0) return;
    std::uint64_t& least = metrics.try_emplace(name, metric).first->second;
    least = std::min(least, metric);
  }

  std::map<std::string, std::uint64_t> metrics;
};

DefaultRoutes ipv4_default_routes() {
  DefaultRoutes routes;
  std::ifstream table = open_text("/proc/net/route");
  std::string name;
  std::string mask;
  std::string rest;
  unsigned flags = 0;
  std::uint64_t metric = 0;
  while (std::getline(table, rest) &&
         table >> name >> rest >> rest >> std::hex >> flags >> rest >> rest >> std::dec >> metric >> mask) {
    if (mask == "00000000") routes.add(name, flags, metric);
  }
  return routes;
}

DefaultRoutes ipv6_default_routes() {
  DefaultRoutes routes;
  std::ifstream table = open_text("/proc/net/ipv6_route");
  std::string name;
  std::string prefix_length;
  std::string rest;
  unsigned flags = 0;
  std::uint64_t metric = 0;
  while (table >> std::hex >> rest >> prefix_length >> rest >> rest >> rest >> metric >> rest >> rest >> flags &&
         std::getline(table, name)) {
    if (prefix_length == "00") routes.add(name.substr(name.rfind(' ') + 1), flags, metric);
  }
  return routes;
}

std::optional<std::uint64_t> speed_of(const std::string& name) {
  std::int64_t megabits = 0;
  open_text("/sys/class/net/" + name + "/speed") >> megabits;
  return megabits > 0 ? std::optional<std::uint64_t>(megabits) : std::nullopt;
}

// Returns an empty string for an address to which no peer could connect.
std::string host_of(const sockaddr* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (address && address->sa_family == AF_INET) {
    inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, text.data(), text.size());
  } else if (address && address->sa_family == AF_INET6) {
    const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    if (!IN6_IS_ADDR_LINKLOCAL(&host)) inet_ntop(AF_INET6, &host, text.data(), text.size());
  }
  return text.data();
}

std::vector<InterfaceAddress> ranked_addresses() {
  std::vector<InterfaceAddress> all = interface_addresses();
  const std::array routes = {ipv4_default_routes(), ipv6_default_routes()};
  std::ranges::stable_sort(all, {}, [&](const InterfaceAddress& address) {
    const auto& metrics = routes[address.is_ipv6() ? 1 : 0].metrics;
    const auto route = metrics.find(address.name);
    const bool routed = route != metrics.end();
    const bool host_local =
        std::ranges::any_of(kHostLocalPrefixes, [&](auto prefix) { return address.name.starts_with(prefix); });
    return std::tuple(address.name == "lo", address.host.starts_with("169.254."), !routed, !routed && host_local,
                      !address.has_carrier, address.is_ipv6(), routed ? route->second : 0);
  });
  return all;
}

}  // namespace

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owned(first, freeifaddrs);
  std::vector<InterfaceAddress> all;
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    const std::string host = host_of(entry->ifa_addr);
    if (host.empty() || (entry->ifa_flags & IFF_UP) == 0) continue;
    all.push_back({entry->ifa_name, host, (entry->ifa_flags & IFF_RUNNING) != 0});
  }
  return all;
}

std::vector<NicInfo> interfaces() {
  std::vector<NicInfo> found;
  for (const InterfaceAddress& address : ranked_addresses()) {
    found.push_back({address.name, address.host, speed_of(address.name), found.empty()});
  }
  return found;
}

std::string interface_with_first_address(const std::string& host) {
  const std::vector<InterfaceAddress> all = interface_addresses();
  const auto found = std::ranges::find(all, host, &InterfaceAddress::host);
  if (found == all.end()) return {};
  const auto is_sibling = [&](const InterfaceAddress& other) {
    return other.name == found->name && other.is_ipv6() == found->is_ipv6();
  };
  return std::none_of(all.begin(), found, is_sibling) ? found->name : "";
}

std::string default_host(bool ipv4_only) {
  for (const InterfaceAddress& address : ranked_addresses()) {
    if (!ipv4_only || !address.is_ipv6()) return address.host;
  }
  return "127.0.0.1";
}

}  // namespace crossdock::os
