#include "bindings/nccl_net/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "engine/os/text_file.h"

namespace crossdock::nccl_net {
namespace {

struct Interface {
  std::string name;
  std::string host;
};

/// Lists the addresses that a peer could dial, in the kernel's order.
std::vector<Interface> running_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owned(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    if (!entry->ifa_addr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    std::array<char, INET6_ADDRSTRLEN> text{};
    if (entry->ifa_addr->sa_family == AF_INET) {
      inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr, text.data(), text.size());
      found.push_back({entry->ifa_name, text.data()});
    } else if (entry->ifa_addr->sa_family == AF_INET6) {
      const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_addr;
      if (IN6_IS_ADDR_LINKLOCAL(&host)) continue;
      inet_ntop(AF_INET6, &host, text.data(), text.size());
      found.push_back({entry->ifa_name, std::string("[").append(text.data()).append("]")});
    }
  }
  return found;
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): NCCL reads its variables in the same way
  return value ? value : "";
}

/// `list` is `[^][=]name,...`. A name is a prefix unless there is `=`, and `^` excludes the names.
bool allows(std::string_view list, std::string_view interface) {
  const bool excludes = list.starts_with('^');
  list.remove_prefix(excludes ? 1 : 0);
  const bool exact = list.starts_with('=');
  list.remove_prefix(exact ? 1 : 0);
  while (!list.empty()) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(item.size() + 1, list.size()));
    const std::string_view name = item.substr(0, item.find(':'));  // NCCL ignores a port here.
    if (!name.empty() && (exact ? interface == name : interface.starts_with(name))) return !excludes;
  }
  return excludes;
}

double number_in(const std::string& path) {
  double number = 0;
  os::open_text(path) >> number;
  return std::max(number, 0.0);
}

}  // namespace

std::optional<std::string> address_chosen_for_nccl() {
  const std::string_view list = variable("NCCL_SOCKET_IFNAME");
  // NCCL ignores a value of one character.
  if (list.size() <= 1 || !variable("CROSSDOCK_LISTEN").empty()) return {};
  for (const Interface& interface : running_interfaces()) {
    if (allows(list, interface.name)) return interface.host;
  }
  throw std::invalid_argument("NCCL_SOCKET_IFNAME=" + std::string(list) +
                              " allows no interface that has a routable address; change it, or set CROSSDOCK_LISTEN");
}

std::string host_of(const Endpoint& endpoint) { return endpoint.address().substr(0, endpoint.address().rfind(':')); }

int megabits_per_second(const Endpoint& endpoint) {
  double gigabits = 0;
  for (const auto& [port, traffic] : endpoint.stats().rdma_ports) {
    const std::size_t colon = port.find(':');  // A device's only port has the device's name.
    const std::string number = colon == std::string::npos ? "1" : port.substr(colon + 1);
    gigabits += number_in("/sys/class/infiniband/" + port.substr(0, colon) + "/ports/" + number + "/rate");
  }
  if (gigabits > 0) return static_cast<int>(1000 * gigabits);
  for (const Interface& interface : running_interfaces()) {
    if (interface.host == host_of(endpoint))
      return static_cast<int>(number_in("/sys/class/net/" + interface.name + "/speed"));
  }
  return 0;
}

}  // namespace crossdock::nccl_net
