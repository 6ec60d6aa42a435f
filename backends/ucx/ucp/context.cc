#include "backends/ucx/ucp/context.h"

#include <set>

#include "backends/ucx/ucp/lanes.h"
#include "crossdock/error.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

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

std::shared_ptr<ucp_context> init_context(const ucp_config_t* config, bool polls) {
  const ucp_params_t wanted{.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                            .features = UCP_FEATURE_TAG | (polls ? 0U : unsigned{UCP_FEATURE_WAKEUP}),
                            .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  check(ucp_init(&wanted, config, &context), "start");
  return {context, ucp_cleanup};
}

}  // namespace

void check(ucs_status_t status, std::string_view doing) {
  if (status == UCS_OK) return;
  throw Error(status == UCS_ERR_UNREACHABLE ? Fault::no_route : Fault::failed,
              fmt::format("UCX cannot {}: {}", doing, ucs_status_string(status)));
}

// Only workers open ports. It is therefore safe to start a first context just to see which devices UCX would use.
std::shared_ptr<ucp_context> start_context(const UcpOptions& options) {
  const UcpTcpScope& scope = options.tcp;
  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config), "read its settings");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> owned(config, ucp_config_release);
  if (scope.host.empty() && !options.forbids_tcp) return init_context(config, options.polls);

  choose_family(config, scope.ipv6);
  std::shared_ptr<ucp_context> context = init_context(config, options.polls);
  std::set<std::string> kept;
  std::set<std::string> outside;
  for (const auto& [transport, device] : resources_of(context.get())) {
    if (transport == "tcp") {
      (device == scope.interface && !options.forbids_tcp ? kept : outside).insert(device);
    } else if (device.find(':') != std::string::npos) {  // A NIC's port. Shared memory and GPUs have no colon.
      kept.insert(device);
    }
  }
  if (outside.empty()) return context;
  if (kept.empty() && options.forbids_tcp) {
    throw Error(Fault::no_route, "UCX has no transport for this machine's fabric, and would only use sockets");
  }
  if (kept.empty()) {
    throw Error(Fault::no_route,
                fmt::format("UCX would listen on the first address of {}, and the endpoint listens only on {}",
                            fmt::join(outside, " and "), scope.host));
  }
  context.reset();
  check(ucp_config_modify(config, "NET_DEVICES", fmt::format("{}", fmt::join(kept, ",")).c_str()), "limit its devices");
  return init_context(config, options.polls);
}

}  // namespace crossdock
