#include "engine/endpoint/engine.h"

#include <unistd.h>

#include <stdexcept>

#include "crossdock/limits.h"
#include "engine/os/interrupt.h"
#include "engine/os/log.h"
#include "engine/os/setting_text.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

// How long `close` lets notifications that were posted just before it go out.
constexpr Duration kLinger = 1s;

Settings settings_for(const EndpointOptions& options) {
  std::map<std::string, std::string> given = options.settings;
  if (options.listen) given["listen"] = *options.listen;
  if (options.transports) given["transports"] = fmt::format("{}", fmt::join(*options.transports, ","));
  if (options.transports && setting_text::items(given["transports"]).empty()) {
    throw std::invalid_argument("transports is empty");
  }
  Settings settings = Settings::resolved(given);
  settings.timeout = options.timeout.value_or(settings.timeout);
  if (settings.timeout <= 0s || settings.timeout > kMaxTimeout) {
    throw std::invalid_argument("timeout must be a positive number of seconds, up to a year");
  }
  return settings;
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

const BackendType& type_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const BackendType& type : backend_types()) {
    if (type.name == name) return type;
    known.push_back(type.name);
  }
  throw std::invalid_argument(fmt::format("'{}' in transports or CROSSDOCK_TRANSPORTS is not one of {}",
                                          printable(name), fmt::join(known, ", ")));
}

}  // namespace

Core::Core(const EndpointOptions& options)
    : settings(settings_for(options)),
      incarnation(os::random<Incarnation>()),
      name(name_for(options, incarnation)),
      page(std::make_shared<ControlPage>()),
      staging(settings.staging_bytes),
      loop("crossdock-loop", 1, [this](const auto& life) { page->live_through(life); }),
      blocking_pool("crossdock-chore", 1),
      workers("crossdock-work", static_cast<unsigned>(settings.threads)),
      connect_pool("crossdock-join", 2),
      cache(settings.registration_cache_bytes, blocking_pool,
            [this](BufferId id) { defer([this, id] { service.buffer_dropped(id); }); }) {}

Core::~Core() {
  for (os::Executor* executor : {&loop, &workers, &connect_pool, &blocking_pool}) executor->stop();
}

void Core::start() {
  page->await_life();
  const std::scoped_lock guard(mutex);
  choose_backends();
  address = connections.listen(settings.listen);
}

void Core::choose_backends() {
  std::vector<const BackendType*> wanted;
  for (const std::string& transport : settings.transports) wanted.push_back(&type_named(transport));
  if (wanted.empty()) {
    for (const BackendType& type : backend_types()) wanted.push_back(&type);
    std::ranges::stable_partition(
        wanted, [&](const BackendType* type) { return !type->only_sockets || !type->only_sockets(settings); });
  }
  std::vector<std::string> missing;
  for (const BackendType* type : wanted) {
    if (backend_named(type->name)) continue;
    try {
      if (const std::string obstacle = type->obstacle(settings, false); !obstacle.empty())
        throw Error(Fault::no_route, obstacle);
      backends.push_back(type->make({incarnation, settings, workers, blocking_pool, connect_pool}));
      uses_local_sockets |= type->local;
    } catch (const Error& error) {
      obstacles[type->name] = error.what();
      if (settings.asks_for(type->name))
        missing.push_back(fmt::format("{} can't be used: {}", type->name, error.what()));
    }
  }
  if (backends.empty()) throw Error(Fault::no_route, fmt::format("{}", fmt::join(missing, "; ")));
  if (!missing.empty()) log(LogLevel::warning, fmt::format("{}", fmt::join(missing, "; ")));
}

void Core::close(CloseTimeout timeout, bool regardless) {
  if (const std::scoped_lock one_closer(closing_); stopped_) return;
  const auto active = [this] { return std::vector(transfers.active().begin(), transfers.active().end()); };
  std::unique_lock guard(mutex);
  closed = true;
  auto started = active();
  guard.unlock();
  finish_detached(*this, std::move(started), timeout);

  guard.lock();
  std::vector<Transfer> notes;
  for (const auto& operation : transfers.active()) {
    if (operation->stage == TransferState::Stage::note || operation->persistent) notes.emplace_back(operation);
  }
  guard.unlock();
  wait_interruptibly(notes, std::min(kLinger, timeout.duration));

  guard.lock();
  inbox.close();
  changed.notify_all();
  std::vector<Transfer> ending = transfers.fail_all(active(), {Fault::cancelled, "the endpoint was closed"});
  const Transfer fenced = ending.emplace_back(exports.revoke_all(timeout.duration));
  guard.unlock();
  wait_interruptibly(ending);

  // Memory that isn't fenced stays with its export, which keeps this core alive in turn.
  const InterruptScope uninterrupted(nullptr);
  const std::scoped_lock one_closer(closing_);
  if (!stopped_ && (!fenced.error() || regardless)) stop();
  fenced.wait();
  regions.clear();
  staging.clear();
  guard.lock();
  if (const std::optional<Error> error = transfers.take_unseen_failure()) throw Error(*error);
}

void Core::stop() {
  stopped_ = true;
  {
    const std::scoped_lock guard(mutex);
    connections.say_goodbye();
  }
  for (os::Executor* executor : {&loop, &workers, &connect_pool, &blocking_pool}) executor->stop();
  for (const auto& backend : backends) backend->stop();
  const std::scoped_lock guard(mutex);
  connections.clear();
  service.clear();
  exports.clear();
  transfers.clear();
  deadlines.clear();
  for (const auto& backend : backends) backend->clear();
}

void Core::require_own_process() const {
  if (fork_guard.inherited()) {
    throw Error(Fault::failed, "this endpoint belongs to the parent process; a forked child must make its own");
  }
}

std::unique_lock<std::mutex> Core::lock() {
  require_own_process();
  return std::unique_lock(mutex);
}

std::unique_lock<std::mutex> Core::enter() {
  std::unique_lock guard = lock();
  if (closed) throw std::invalid_argument("the endpoint is closed");
  return guard;
}

void Core::defer(std::function<void()> function, Instant when) {
  auto run = [this, deferred = std::move(function)]() mutable {
    const std::scoped_lock guard(mutex);
    std::exchange(deferred, nullptr)();
  };
  if (when == Instant{}) return loop.post(std::move(run));
  std::make_shared<os::FunctionTask>(loop, [when, later = std::move(run)]() mutable {
    if (Clock::now() < when) return os::Next::at(when);
    later();
    return os::Next::finished();
  })->wake();
}

Backend* Core::backend_named(std::string_view wanted) const {
  const auto found = std::ranges::find(backends, wanted, &Backend::name);
  return found == backends.end() ? nullptr : found->get();
}

BackendSet Core::only(const Backend& backend) const {
  return 1U << (std::ranges::find(backends, &backend, &std::unique_ptr<Backend>::get) - backends.begin());
}

std::vector<std::string> Core::transports() const {
  std::vector<std::string> names;
  for (const auto& backend : backends) names.emplace_back(backend->name());
  return names;
}

EndpointInfo Core::card_for(const PeerState& peer) const {
  return {name, address, os::boot_id(), transports(), peer.our_key};
}

}  // namespace crossdock
