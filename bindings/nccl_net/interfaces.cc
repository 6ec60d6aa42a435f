#include "bindings/nccl_net/interfaces.h"

#include <algorithm>

#include "engine/os/environment.h"
#include "engine/os/interfaces.h"
#include "engine/os/text_file.h"

namespace crossdock::nccl_net {
namespace {

/// Returns the host as `listen` takes it.
std::string bracketed_host(const os::InterfaceAddress& address) {
  return address.is_ipv6() ? std::string("[").append(address.host).append("]") : address.host;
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

double number_in(const std::string& path) { return std::max(os::leading_number<double>(os::first_line(path)), 0.0); }

}  // namespace

std::optional<std::string> address_chosen_for_nccl() {
  const std::string_view list = os::environment_variable("NCCL_SOCKET_IFNAME");
  // NCCL ignores a value of one character.
  if (list.size() <= 1 || !os::environment_variable("CROSSDOCK_LISTEN").empty()) return {};
  for (const os::InterfaceAddress& interface : os::interface_addresses()) {
    if (interface.has_carrier && allows(list, interface.name)) return bracketed_host(interface);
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
  for (const os::InterfaceAddress& interface : os::interface_addresses()) {
    if (bracketed_host(interface) == host_of(endpoint))
      return static_cast<int>(number_in("/sys/class/net/" + interface.name + "/speed"));
  }
  return 0;
}

}  // namespace crossdock::nccl_net
