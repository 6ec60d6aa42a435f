#include "crossdock/info.h"

#include "engine/core/backend.h"
#include "engine/os/interfaces.h"

namespace crossdock {

Info info() {
  Info found{.nics = os::interfaces(), .settings = Settings::from_environment().describe()};
  for (const BackendType& type : backend_types()) {
    const std::string obstacle = type.obstacle(true);
    found.backends.push_back(
        {std::string(type.name), obstacle.empty(), obstacle.empty() ? std::string(type.summary) : obstacle});
  }
  if (Gpu* running = started_gpu()) found.gpus = running->devices();
  return found;
}

}  // namespace crossdock
