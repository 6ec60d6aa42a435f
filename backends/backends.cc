// The table of backends. To add a transport, add its folder and one row here.

#include "backends/cuda_ipc/cuda_ipc.h"
#include "backends/libfabric/libfabric.h"
#include "backends/nccl/nccl.h"
#include "backends/rdma/rdma.h"
#include "backends/shm/shm.h"
#include "backends/tcp/tcp.h"
#include "backends/ucx/ucx.h"

namespace crossdock {
namespace {

std::string always_usable(const Settings& /*settings*/, bool /*thorough*/) { return {}; }

}  // namespace

std::vector<BackendType>& backend_types() {
  // The table is never destroyed, because an endpoint may be closed while the process exits.
  static auto* const types = new std::vector<BackendType>{
      {"cuda_ipc", "GPU memory on one host or NVLink domain, by one kernel", true, cuda_ipc_unavailable_reason,
       make_cuda_ipc},
      {"shm", "any memory on one host: mapped, by cross-memory calls, or through a ring", true, always_usable,
       make_shm},
      {"rdma", "any memory over InfiniBand or RoCE, striped over the nearest NICs", false, rdma_unavailable_reason,
       make_rdma, nullptr, add_rdma_ports},
      {"libfabric", "any memory over EFA or Slingshot; elsewhere over sockets, if `transports` names it", false,
       libfabric_unavailable_reason, make_libfabric, libfabric_only_sockets},
      {"ucx", "any memory over whatever fabric UCX drives", false, ucx_unavailable_reason, make_ucx, ucx_only_sockets},
      {"nccl", "GPU memory over whatever fabric NCCL drives, if `transports` names it", false, nccl_unavailable_reason,
       make_nccl, nccl_only_sockets},
      {"tcp", "any memory on any host, over IPv4 or IPv6", false, always_usable, make_tcp},
  };
  return *types;
}

}  // namespace crossdock
