#include "engine/os/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/route.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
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

bool is_ipv6(const NicInfo& nic) { return nic.address.find(':') != std::string::npos; }

/// The addresses of the interfaces that are up, in the kernel's order.
struct Addresses {
  Addresses() {
    ifaddrs* first = nullptr;
    if (getifaddrs(&first) != 0) return;
    const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owned(first, freeifaddrs);
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
      const std::string host = host_of(entry->ifa_addr);
      if (host.empty() || (entry->ifa_flags & IFF_UP) == 0) continue;
      all.push_back({.name = entry->ifa_name, .address = host});
      if ((entry->ifa_flags & IFF_RUNNING) == 0) without_carrier.emplace(entry->ifa_name);
    }
  }

  std::vector<NicInfo> all;
  std::set<std::string> without_carrier;
};

std::vector<NicInfo> ranked_addresses() {
  Addresses found;
  const std::array routes = {ipv4_default_routes(), ipv6_default_routes()};
  std::ranges::stable_sort(found.all, {}, [&](const NicInfo& nic) {
    const auto& metrics = routes[is_ipv6(nic) ? 1 : 0].metrics;
    const auto route = metrics.find(nic.name);
    const bool routed = route != metrics.end();
    const bool host_local =
        std::ranges::any_of(kHostLocalPrefixes, [&](auto prefix) { return nic.name.starts_with(prefix); });
    return std::tuple(nic.name == "lo", nic.address.starts_with("169.254."), !routed, !routed && host_local,
                      found.without_carrier.contains(nic.name), is_ipv6(nic), routed ? route->second : 0);
  });
  return std::move(found.all);
}

}  // namespace

std::vector<NicInfo> interfaces() {
  std::vector<NicInfo> found = ranked_addresses();
  for (NicInfo& nic : found) nic.speed_mbps = speed_of(nic.name);
  if (!found.empty()) found.front().is_default = true;
  return found;
}

std::string interface_with_first_address(const std::string& host) {
  const std::vector<NicInfo> all = Addresses().all;
  const auto found = std::ranges::find(all, host, &NicInfo::address);
  if (found == all.end()) return {};
  const auto is_sibling = [&](const NicInfo& nic) {
    return nic.name == found->name && is_ipv6(nic) == is_ipv6(*found);
  };
  return std::none_of(all.begin(), found, is_sibling) ? found->name : "";
}

std::string default_host(bool ipv4_only) {
  for (const NicInfo& nic : ranked_addresses()) {
    if (!ipv4_only || !is_ipv6(nic)) return nic.address;
  }
  return "127.0.0.1";
}

}  // namespace crossdock::os
