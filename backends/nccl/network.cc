#include "backends/nccl/network.h"

#include <atomic>

#include "crossdock/error.h"
#include "engine/os/log.h"
#include "engine/os/setting_text.h"
#include "engine/os/site_settings.h"

namespace crossdock::nccl {

// NCCL takes the first network that works, of its plugin, InfiniBand and sockets. If NCCL_NET names one, NCCL takes
// that one or fails.
std::string sockets_remark(const os::Fabrics& fabrics) {
  const SiteSettings site;
  const std::string network = site.variable("NCCL_NET").text;
  const std::string ib_disabled = site.variable("NCCL_IB_DISABLE").text;
  if (setting_text::lower_case(network) == "socket") return "NCCL only uses sockets, as NCCL_NET says";
  if (fabrics.rdma && (ib_disabled.empty() || ib_disabled == "0")) return {};
  if (fabrics.efa || fabrics.slingshot) {
    return network.empty() ? "NCCL only uses sockets here unless its plugin aws-ofi-nccl works; name the plugin's "
                             "network in NCCL_NET to be sure"
                           : "";
  }
  return fabrics.tcpx ? "NCCL only uses sockets here, which reach GPU memory if Google's TCPX plugin is installed"
                      : "NCCL only uses sockets here";
}

// NCCL chooses its interfaces once for the whole process, by its own variables, and no call can narrow them.
void require_named(const Settings& settings, const os::Fabrics& fabrics) {
  if (settings.asks_for("nccl")) return;
  std::string reason = "NCCL opens ports outside `listen`, so it is used only if `transports` names it";
  if (fabrics.tcpx) {
    reason = "only nccl can use this machine's GPUDirect-TCPX, but " + reason +
             "; set CROSSDOCK_TRANSPORTS=cuda_ipc,shm,nccl,tcp on both sides";
    static std::atomic_flag warned;
    if (settings.transports.empty() && !warned.test_and_set()) log(LogLevel::warning, reason);
  }
  throw Error(Fault::no_route, reason);
}

}  // namespace crossdock::nccl
