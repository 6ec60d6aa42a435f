#include "engine/control/local_endpoint.h"

#include <unistd.h>

#include "crossdock/limits.h"
#include "engine/os/setting_text.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/transport/transfer_state.h"

namespace crossdock {
namespace {

Settings settings_for(const EndpointOptions& options) {
  std::map<std::string, std::string> given = options.settings;
  if (options.listen) given["listen"] = *options.listen;
  if (options.transports) given["transports"] = fmt::to_string(fmt::join(*options.transports, ","));
  if (options.transports && setting_text::items(given["transports"]).empty()) {
    throw std::invalid_argument("transports is empty");
  }
  if (options.timeout) {
    if (*options.timeout <= 0s || *options.timeout > kMaxTimeout) {
      throw std::invalid_argument("timeout must be a positive number of seconds, up to a year");
    }
    // It goes through the table like any setting, because the defaults of other settings follow it.
    given["timeout"] = fmt::to_string(std::chrono::duration<double>(*options.timeout).count());
  }
  return Settings::resolved(given);
}

std::string name_for(const EndpointOptions& options, Incarnation incarnation) {
  if (!options.name) {
    return fmt::format("{}-{}-{:x}", os::host_name(), getpid(), static_cast<std::uint64_t>(incarnation) & 0xffff);
  }
  if (options.name->empty() || options.name->size() > limits::kNameBytes) {
    throw std::invalid_argument(fmt::format("an endpoint's name must have from 1 to {} bytes", limits::kNameBytes));
  }
  return *options.name;
}

}  // namespace

LocalEndpoint::Threads::Threads(const Settings& settings, ControlPage& page)
    : loop("crossdock-loop", 1, [&page](const auto& run) { page.show_alive_during(run); }),
      blocking_pool("crossdock-block", 1),
      workers("crossdock-work", static_cast<unsigned>(settings.threads)),
      connect_pool("crossdock-conn", 2) {}

LocalEndpoint::LocalEndpoint(const EndpointOptions& options)
    : settings_(settings_for(options)),
      incarnation_(identity_.incarnation()),
      name_(name_for(options, incarnation_)),
      page_(std::make_shared<ControlPage>()),
      staging_(settings_.staging_bytes),
      threads_(settings_, *page_),
      context_{incarnation_,          settings_, threads_.loop, threads_.workers, threads_.blocking_pool,
               threads_.connect_pool, staging_},
      backends_(context_),
      ticker_(threads_.loop, settings_.timeout) {
  page_->wait_until_alive();
}

void LocalEndpoint::stop_threads() {
  for (os::Executor* executor : threads_.all()) executor->stop_threads();
}

void LocalEndpoint::stop() {
  stop_threads();
  for (os::Executor* executor : threads_.all()) executor->stop();
}

EndpointInfo LocalEndpoint::info(const Key& key) const {
  return {
      name_, addresses_, os::boot_id(), backends_.names(), key, settings_.encrypt, settings_.compress.value_or(true)};
}

void LocalEndpoint::require_own_process() const {
  if (inherited()) throw inherited_endpoint();
}

void LocalEndpoint::require_open() const {
  require_own_process();
  if (closed()) throw std::invalid_argument("the endpoint is closed");
}

}  // namespace crossdock
