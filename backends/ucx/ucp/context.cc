#include "backends/ucx/ucp/context.h"

#include <cstdio>
#include <cstdlib>
#include <set>
#include <vector>

#include "crossdock/error.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

struct Resource {
  std::string transport;
  std::string device;
};

void choose_family(ucp_config_t* config, bool ipv6) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  const std::pair version(major, minor);
  if (version < std::pair(1U, 12U)) return;  // Older versions of UCX's TCP have only IPv4.
  const char* name = version < std::pair(1U, 17U) ? "AF_PRIO" : "TCP_AF_PRIO";
  check(ucp_config_modify(config, name, ipv6 ? "inet6" : "inet"), "choose an address family");
}

std::shared_ptr<ucp_context> init_context(const ucp_config_t* config) {
  const ucp_params_t wanted{.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                            .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
                            .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  check(ucp_init(&wanted, config, &context), "start");
  return {context, ucp_cleanup};
}

// UCP reports its devices only as printed text, in lines such as "#  resource 1 :  md 1 dev 1 flags -- tcp/eth0".
std::vector<Resource> resources_of(ucp_context_h context) {
  char* printed = nullptr;
  std::size_t length = 0;
  std::FILE* file = open_memstream(&printed, &length);
  if (!file) throw std::bad_alloc();
  ucp_context_print_info(context, file);
  const bool complete = std::fclose(file) == 0;
  const std::unique_ptr<char, decltype(&std::free)> owned(printed, std::free);

  std::vector<Resource> resources;
  std::istringstream lines(complete ? printed : "");
  for (std::string line; std::getline(lines, line);) {
    const std::string name = line.substr(line.rfind(' ') + 1);
    const std::size_t slash = name.find('/');
    if (line.find(" resource ") == std::string::npos || slash == std::string::npos) continue;
    resources.push_back({name.substr(0, slash), name.substr(slash + 1)});
  }
  if (resources.empty()) throw Error(Fault::no_route, "this version of UCX doesn't tell which devices it would use");
  return resources;
}

}  // namespace

void check(ucs_status_t status, std::string_view doing) {
  if (status == UCS_OK) return;
  throw Error(status == UCS_ERR_UNREACHABLE ? Fault::no_route : Fault::failed,
              fmt::format("UCX cannot {}: {}", doing, ucs_status_string(status)));
}

// Only workers open ports. It is therefore safe to start a first context just to see which devices UCX would use.
std::shared_ptr<ucp_context> start_context(const UcpTcpScope& scope) {
  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config), "read its settings");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> owned(config, ucp_config_release);
  if (scope.host.empty()) return init_context(config);

  choose_family(config, scope.ipv6);
  std::shared_ptr<ucp_context> context = init_context(config);
  std::set<std::string> kept;
  std::set<std::string> outside;
  for (const auto& [transport, device] : resources_of(context.get())) {
    if (transport == "tcp") {
      (device == scope.interface ? kept : outside).insert(device);
    } else if (device.find(':') != std::string::npos) {  // A NIC's port. Shared memory and GPUs have no colon.
      kept.insert(device);
    }
  }
  if (outside.empty()) return context;
  if (kept.empty()) {
    throw Error(Fault::no_route,
                fmt::format("UCX would listen on the first address of {}, and the endpoint listens only on {}",
                            fmt::join(outside, " and "), scope.host));
  }
  context.reset();
  check(ucp_config_modify(config, "NET_DEVICES", fmt::format("{}", fmt::join(kept, ",")).c_str()), "limit its devices");
  return init_context(config);
}

}  // namespace crossdock
