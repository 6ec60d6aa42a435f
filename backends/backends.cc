#include <array>

#include "backends/cuda_ipc/cuda_ipc.h"
#include "backends/shm/shm.h"
#include "backends/tcp/tcp.h"

namespace crossdock {
namespace {

std::string always_usable(bool /*thorough*/) { return {}; }

constexpr std::array kTypes = {
    BackendType{"cuda_ipc", "GPU memory on one host or NVLink domain, by one kernel", true, cuda_ipc_obstacle,
                make_cuda_ipc},
    BackendType{"shm", "any memory on one host: mapped, by cross-memory calls, or through a ring", true, always_usable,
                make_shm},
    BackendType{"tcp", "any memory on any host, over IPv4 or IPv6", false, always_usable, make_tcp},
};

}  // namespace

std::span<const BackendType> backend_types() { return kTypes; }

}  // namespace crossdock
