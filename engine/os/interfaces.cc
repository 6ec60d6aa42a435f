#include "engine/os/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <sstream>
#include <tuple>

namespace crossdock::os {
namespace {

std::string default_route_interface() {
  std::ifstream table("/proc/net/route");
  for (std::string line; std::getline(table, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") return name;
  }
  return {};
}

std::optional<std::uint64_t> speed_of(const std::string& name) {
  std::int64_t megabits = 0;
  std::ifstream("/sys/class/net/" + name + "/speed") >> megabits;
  return megabits > 0 ? std::optional<std::uint64_t>(megabits) : std::nullopt;
}

// Empty for what no peer could dial.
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

}  // namespace

std::vector<NicInfo> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owned(first, freeifaddrs);

  std::vector<NicInfo> found;
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    const std::string host = host_of(entry->ifa_addr);
    if (host.empty() || (entry->ifa_flags & IFF_UP) == 0) continue;
    found.push_back({.name = entry->ifa_name, .address = host, .speed_mbps = speed_of(entry->ifa_name)});
  }
  const std::string routed = default_route_interface();
  std::ranges::stable_sort(found, {}, [&](const NicInfo& nic) {
    return std::tuple(nic.name == "lo", nic.name != routed, nic.name.starts_with("docker"), is_ipv6(nic));
  });
  if (!found.empty()) found.front().is_default = true;
  return found;
}

std::string default_host(bool ipv4_only) {
  for (const NicInfo& nic : interfaces()) {
    if (!ipv4_only || !is_ipv6(nic)) return nic.address;
  }
  return "127.0.0.1";
}

}  // namespace crossdock::os
