#include "engine/transport/backend_list.h"

#include <algorithm>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

const BackendType& backend_type_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const BackendType& type : backend_types()) {
    if (type.name == name) return type;
    known.push_back(type.name);
  }
  throw std::invalid_argument(fmt::format("'{}' in transports or CROSSDOCK_TRANSPORTS is not one of {}",
                                          printable(name), fmt::join(known, ", ")));
}

std::vector<const BackendType*> wanted_backends(const Settings& settings) {
  std::vector<const BackendType*> wanted;
  for (const std::string& transport : settings.transports) wanted.push_back(&backend_type_named(transport));
  if (!wanted.empty()) return wanted;
  for (const BackendType& type : backend_types()) wanted.push_back(&type);
  std::ranges::stable_partition(
      wanted, [&](const BackendType* type) { return !type->only_sockets || !type->only_sockets(settings); });
  return wanted;
}

}  // namespace

BackendList::BackendList(const BackendContext& context) {
  std::vector<std::string> missing;
  for (const BackendType* type : wanted_backends(context.settings)) {
    if (find(type->name)) continue;
    try {
      const std::string reason = type->unavailable_reason(context.settings, false);
      if (!reason.empty()) throw Error(Fault::no_route, reason);
      backends_.push_back(type->make(context));
      backends_.back()->is_cleartext_fallback_ = type->only_sockets && find("tcp");
      use_local_sockets_ |= type->local;
    } catch (const Error& error) {
      unavailable_[type->name] = error.what();
      if (context.settings.asks_for(type->name)) {
        missing.push_back(fmt::format("{} can't be used: {}", type->name, error.what()));
      }
    }
  }
  const std::string reasons = fmt::to_string(fmt::join(missing, "; "));
  if (backends_.empty()) throw Error(Fault::no_route, reasons);
  if (!missing.empty()) log(LogLevel::warning, reasons);
}

Backend* BackendList::find(std::string_view name) const {
  const auto found = std::ranges::find(backends_, name, &Backend::name);
  return found == backends_.end() ? nullptr : found->get();
}

BackendSet BackendList::only(std::string_view name) const {
  return 1U << (std::ranges::find(backends_, name, &Backend::name) - backends_.begin());
}

std::vector<std::string> BackendList::names() const {
  std::vector<std::string> all;
  for (const auto& backend : backends_) all.emplace_back(backend->name());
  return all;
}

std::string BackendList::absence_reason(std::string_view name) const {
  const auto found = unavailable_.find(name);
  return found != unavailable_.end() ? found->second : "not among this endpoint's transports";
}

std::string BackendList::unreachable_reason(const Backend& backend, const PeerInfo& peer) {
  if (!peer.has_transport(backend.name())) return fmt::format("the peer has only {}", fmt::join(peer.transports, ", "));
  if (backend.is_cleartext_fallback_ && peer.encrypts_data && peer.has_transport("tcp")) {
    return "it ranks below tcp, which is encrypted, and it may use sockets in the clear; name it before tcp to use it";
  }
  return backend.unreachable_reason(peer);
}

void BackendList::require_reach(const PeerInfo& peer) const {
  std::vector<std::string> reasons;
  for (const auto& backend : backends_) {
    const std::string reason = unreachable_reason(*backend, peer);
    if (reason.empty()) return;
    reasons.push_back(fmt::format("{}: {}", backend->name(), reason));
  }
  throw Error(Fault::no_route,
              fmt::format("no transport reaches it ({}); allow tcp on both sides", fmt::join(reasons, "; ")));
}

}  // namespace crossdock
