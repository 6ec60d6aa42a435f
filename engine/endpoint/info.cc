// What this machine offers.

#include "crossdock/info.h"

#include "engine/os/interfaces.h"
#include "engine/transport/backend.h"

namespace crossdock {

Info info() {
  const Settings settings = Settings::from_environment();
  Info found{.nics = os::interfaces(), .settings = settings.describe()};
  for (const BackendType& type : backend_types()) {
    const std::string reason = type.unavailable_reason(settings, true);
    found.transports.push_back(
        {std::string(type.name), reason.empty(), reason.empty() ? std::string(type.summary) : reason});
    if (type.add_info) type.add_info(settings, found);
  }
  if (Gpu* running = started_gpu()) found.gpus = running->devices();
  return found;
}

}  // namespace crossdock
