#include "crossdock/info.h"

#include "engine/os/interfaces.h"
#include "engine/transport/backend.h"

namespace crossdock {

Info info() {
  const Settings settings = Settings::from_environment();
  Info found{.nics = os::interfaces(), .rdma_ports = describe_rdma_ports(settings), .settings = settings.describe()};
  for (const BackendType& type : backend_types()) {
    const std::string obstacle = type.obstacle(settings, true);
    found.transports.push_back(
        {std::string(type.name), obstacle.empty(), obstacle.empty() ? std::string(type.summary) : obstacle});
  }
  if (Gpu* running = started_gpu()) found.gpus = running->devices();
  return found;
}

}  // namespace crossdock
