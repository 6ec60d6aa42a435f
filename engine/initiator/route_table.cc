#include "engine/initiator/route_table.h"

#include <algorithm>
#include <utility>

namespace crossdock {

/// The way down the ranking of backends, for one BufferRoute.
struct RouteTable::RouteProbe {
  std::shared_ptr<BufferRoute> result;
  RouteKey key;
  ImportRequest request;
  Credential credential;
  std::uint32_t buffer_index = 0;  ///< In the ticket's grant.
  std::size_t rank = 0;            ///< Of the backend that is being tried.
  Duration lifetime{};             ///< For the result, should an import fail.
  std::vector<std::string> reasons;
  std::vector<std::string> unexpected_reasons;  ///< Those that the user is warned of.

  std::string memories() const {
    const MemoryKind kind = request.remote.kind;
    return fmt::format("{} here, {}{} there", request.local.name(),
                       kind == MemoryKind::cuda ? "cuda" : Place{kind}.name(),
                       kind != MemoryKind::cuda && request.remote.mappable ? " (allocated)" : "");
  }
};

namespace {

// After an import has failed, the next best route serves this long before it is tried again. Each failure makes that
// longer.
constexpr Duration kFirstLifetime = 1s;
constexpr Duration kLongestLifetime = 10min;
constexpr Duration kLifetimeOfRefusal = 100ms;

bool has_expired(Instant time) { return time != kNever && Clock::now() >= time; }

void locate_ticket(const Grant& grant, TicketRoute& route) {
  route.only_link = route.buffers.empty() ? nullptr : route.buffers.front()->route.link;
  for (const auto& buffer : route.buffers) {
    if (buffer->route.link != route.only_link) route.only_link = nullptr;
    route.imports.push_back(buffer->route.memory.get());
  }
  for (Pattern pattern : grant.layout.patterns()) {
    const RemoteBuffer& buffer = grant.buffers[pattern.tag];
    const std::uint32_t kind = buffer.kind == MemoryKind::cuda ? buffer.device + 1U : 0;
    route.kinds.append(Pattern::run(pattern.start, pattern.nbytes(), kind));
    if (!route.only_link) route.by_buffer.append(Pattern::run(pattern.start, pattern.nbytes(), pattern.tag));
    pattern.shift(route.buffers[pattern.tag]->route.address);
    route.located.append(std::move(pattern));
  }
}

}  // namespace

const std::shared_ptr<const TicketRoute>* RouteTable::known_route(const RemoteState& remote, Place local,
                                                                  BackendSet avoided) {
  for (const auto& route : remote.routes) {
    if (route->local == local && route->avoided == avoided) return has_expired(route->expires) ? nullptr : &route;
  }
  return nullptr;
}

std::shared_ptr<const TicketRoute> RouteTable::route(const std::shared_ptr<RemoteState>& remote, Place local,
                                                     BackendSet avoided) {
  if (const auto* known = known_route(*remote, local, avoided)) return *known;
  const auto is_wanted = [&](const TicketRoute& route) { return route.local == local && route.avoided == avoided; };
  std::erase_if(remote->routes, [&](const auto& expired) { return is_wanted(*expired); });

  std::vector<TicketRoute>& incomplete = remote->incomplete_routes;
  if (const auto begun = std::ranges::find_if(incomplete, is_wanted); begun != incomplete.end()) {
    if (!extend(remote, *begun)) return nullptr;
    TicketRoute route = std::move(*begun);
    incomplete.erase(begun);
    return complete(*remote, std::move(route));
  }

  TicketRoute route;
  route.local = local;
  route.avoided = avoided;
  if (extend(remote, route)) return complete(*remote, std::move(route));
  // The probes for all of the ticket's buffers then follow each other with no pause.
  for (std::size_t index = route.buffers.size(); index < remote->grant.value().buffers.size(); ++index) {
    buffer_route(*remote, static_cast<std::uint32_t>(index), local, 0);
  }
  incomplete.push_back(std::move(route));
  return nullptr;
}

bool RouteTable::extend(const std::shared_ptr<RemoteState>& remote, TicketRoute& route) {
  while (route.buffers.size() < remote->grant.value().buffers.size()) {
    const auto index = static_cast<std::uint32_t>(route.buffers.size());
    std::shared_ptr<BufferRoute> buffer = buffer_route(*remote, index, route.local, 0);
    while (buffer->route.link && (route.avoided >> buffer->rank & 1) != 0) {
      route.passed_over |= 1U << buffer->rank;
      buffer = buffer_route(*remote, index, route.local, buffer->rank + 1);
    }
    if (!buffer->settled) return false;
    if (buffer->route.memory && (index == 0 || route.buffers.back() != buffer)) {
      buffer->users.add(remote->ticket.credential.id, remote);
    }
    route.buffers.push_back(std::move(buffer));
  }
  return true;
}

std::shared_ptr<const TicketRoute> RouteTable::complete(RemoteState& remote, TicketRoute route) {
  const Grant& grant = remote.grant.value();
  for (std::size_t index = 0; index < grant.buffers.size(); ++index) {
    const RemoteBuffer& granted = grant.buffers[index];
    const RemoteBuffer& imported = route.buffers[index]->buffer;
    if (granted.lent != imported.lent || (granted.lent && granted.mappable && granted.size != imported.size) ||
        (allows(grant.access, Access::write) && !granted.writable)) {
      throw Malformed("a buffer has changed");
    }
  }
  for (const auto& buffer : route.buffers) {
    const Link* link = buffer->route.link;
    if (buffer->lifetime && buffer->expires == kNever) {
      buffer->expires = Clock::now() + (link ? *buffer->lifetime : kLifetimeOfRefusal);
    }
    route.expires = std::min(route.expires, buffer->expires);
    if (link) counters_.count_route_lookup(link->transport(), std::exchange(buffer->used, true));
  }
  route.credential = remote.ticket.credential;
  route.inflight = remote.inflight;
  locate_ticket(grant, route);
  return remote.routes.emplace_back(std::make_shared<TicketRoute>(std::move(route)));
}

std::shared_ptr<BufferRoute> RouteTable::buffer_route(const RemoteState& remote, std::uint32_t index, Place local,
                                                      std::size_t first_rank) {
  const RemoteBuffer& buffer = remote.grant.value().buffers[index];
  // Memory that isn't lent takes the same route whichever buffer it is in, so all of one kind share an entry.
  const bool shares_entry = !buffer.lent && buffer.named();
  const BufferId id = shares_entry ? BufferId{~static_cast<std::uint64_t>(buffer.kind)} : buffer.id;
  const RouteKey key(id, buffer.writable, local, first_rank);
  std::shared_ptr<BufferRoute>& route = routes_[key];
  if (route && !has_expired(route->expires)) return route;

  const Duration lifetime = route ? std::min(4 * route->lifetime.value(), kLongestLifetime) : kFirstLifetime;
  route = std::make_shared<BufferRoute>(buffer);
  const auto probe = std::make_shared<RouteProbe>(route, key, ImportRequest{pairing_.info().value(), local, buffer},
                                                  remote.ticket.credential, index, first_rank, lifetime);
  if (!settle_locally(*probe)) {
    probes_.push_back(probe);
    if (probes_.size() == 1) request_handle();
  }
  return route;
}

bool RouteTable::settle_locally(RouteProbe& probe) {
  while (probe.rank < backends().size()) {
    Backend& backend = backends()[probe.rank];
    std::string reason = BackendList::unreachable_reason(backend, probe.request.peer);
    if (reason.empty()) reason = backend.unsuitable_reason(probe.request);
    if (!reason.empty()) {
      reject(probe, reason, false);
    } else if (backend.sharing() && backend.sharing()->can_import(probe.request)) {
      return false;
    } else {
      settle(probe, {});
      return true;
    }
  }
  probe.result->refusal = fmt::format("no transport joins {} ({})", probe.memories(), fmt::join(probe.reasons, "; "));
  probe.result->settled = true;
  return true;
}

void RouteTable::request_handle() {
  const std::shared_ptr<RouteProbe>& probe = probes_.front();
  const ExportMemoryCall call{pairing_.prove(probe->credential), probe->buffer_index, probe->request.position,
                              std::string(backends()[probe->rank].name())};
  pairing_.client().call(CallKind::export_memory, call.encode(),
                         [this, weak = std::weak_ptr(probe)](const RpcReply& reply) {
                           const std::shared_ptr<RouteProbe> asked = weak.lock();
                           if (!probes_.empty() && probes_.front() == asked) on_handle(asked, reply);
                         });
}

void RouteTable::on_handle(const std::shared_ptr<RouteProbe>& probe, const RpcReply& reply) {
  if (reply.error && reply.from_peer() && reply.error->fault() != Fault::access_denied) {
    return on_import(*probe, {}, reply.error->what());
  }
  if (reply.error) {
    // That failure says nothing of the buffer, so another ticket or a later transfer asks again.
    if (reply.from_peer()) tickets_.deny(probe->credential.id, *reply.error);
    const auto listed = routes_.find(probe->key);
    if (listed != routes_.end() && listed->second == probe->result) routes_.erase(listed);
    return finish_probe();
  }

  last_import_ = kNever;
  const auto handle =
      std::make_shared<MemoryHandle>(std::string(reply.frame->body.rest()), std::move(reply.frame->descriptors));
  blocking_pool().post(
      [table = pairing_.peer().share(*this), probe, handle, sharing = backends()[probe->rank].sharing()] {
        std::optional<Route> route;
        std::string failure;
        try {
          route = sharing->import_memory(probe->request, *handle);
          // Unmapping may wait for a GPU, and the last user of a route may hold a lock.
          if (route && route->memory) route->memory = table->blocking_pool().destroying_here(std::move(route->memory));
        } catch (const std::exception& error) {
          failure = error.what();
          probe->request.partial.reset();
        }
        const std::scoped_lock lock(table->pairing_.peer().mutex());
        if (table->probes_.empty() || table->probes_.front() != probe) return;
        table->last_import_ = Clock::now();
        table->on_import(*probe, std::move(route), failure);
      });
}

// With neither a route nor a failure, the backend needs another handle.
void RouteTable::on_import(RouteProbe& probe, std::optional<Route> route, const std::string& failure) {
  if (route) {
    settle(probe, std::move(*route));
  } else if (!failure.empty()) {
    reject(probe, failure, true);
    settle_locally(probe);
  }
  probe.result->settled ? finish_probe() : request_handle();
}

void RouteTable::finish_probe() {
  blocking_pool().discard(std::move(probes_.front()));  // It may hold a partial import.
  probes_.pop_front();
  if (!probes_.empty()) request_handle();
  driver_.resume_suspended();
}

void RouteTable::reject(RouteProbe& probe, const std::string& reason, bool tried) {
  const std::string_view transport = backends()[probe.rank++].name();
  decisions_[transport].insert(fmt::format("not for {}: {}", probe.memories(), reason));
  probe.reasons.push_back(fmt::format("{}: {}", transport, reason));
  if (tried) {
    probe.unexpected_reasons.push_back(probe.reasons.back());
    probe.result->lifetime = probe.lifetime;
  }
  probe.request.position = 0;
  if (probe.request.partial) blocking_pool().discard(std::move(probe.request.partial));
}

void RouteTable::settle(RouteProbe& probe, Route route) {
  Backend& backend = backends()[probe.rank];
  if (!route.link) route.link = &failover_.link(route.factory ? *route.factory : *backend.messaging());
  const std::string how = fmt::format("{}, by the {} path", probe.memories(), route.link->path());
  decisions_[backend.name()].insert(
      fmt::format("chosen for {}{}{}", how, route.fallback_reason.empty() ? "" : ": ", route.fallback_reason));
  if (!route.fallback_reason.empty()) probe.unexpected_reasons.push_back(route.fallback_reason);
  if (!probe.unexpected_reasons.empty()) {
    PeerState& peer = pairing_.peer();
    peer.warn(fmt::format("transfers with {} fall back to {} for {} ({})", peer.label(), backend.name(), how,
                          fmt::join(probe.unexpected_reasons, "; ")));
  }
  probe.result->rank = probe.rank;
  probe.result->route = std::move(route);
  probe.result->settled = true;
}

void RouteTable::forget(BufferId buffer) {
  for (auto at = routes_.lower_bound({buffer, false, {}, 0});
       at != routes_.end() && std::get<BufferId>(at->first) == buffer; at = routes_.erase(at)) {
    // The buffer's tickets are invalid. The owner says why, if one of them is used again.
    for (const auto& remote : at->second->users.list()) remote->drop_grant();
  }
  driver_.resume_suspended();
}

void RouteTable::clear() {
  routes_.clear();
  if (!probes_.empty()) blocking_pool().discard(std::exchange(probes_, {}));
  last_import_ = {};
}

std::size_t RouteTable::import_count() const {
  return static_cast<std::size_t>(
      std::ranges::count_if(routes_, [](const auto& entry) { return entry.second->route.memory != nullptr; }));
}

std::string RouteTable::explain() const {
  const PeerState& peer = pairing_.peer();
  std::string text = fmt::format("{} at {}: ", peer.label(), printable(peer.address()));
  if (pairing_.session()) {
    text += pairing_.session()->info().local ? "connected by a local socket" : "connected by TCP";
    text += pairing_.fabric_calls().condition();
  } else {
    text += peer.last_failure().empty() ? "not connected" : "not connected: " + peer.last_failure();
  }
  for (const BackendType& type : backend_types()) {
    const auto add_line = [&](std::string_view line) { text += fmt::format("\n  {}: {}", type.name, line); };
    const Backend* backend = backends().find(type.name);
    std::string reason = backend ? "" : backends().absence_reason(type.name);
    if (backend && pairing_.info()) reason = BackendList::unreachable_reason(*backend, *pairing_.info());
    if (!reason.empty()) {
      add_line("not used: " + reason);
    } else if (const auto decided = decisions_.find(type.name); decided != decisions_.end()) {
      std::ranges::for_each(decided->second, add_line);
    } else {
      add_line(pairing_.info() ? "available; no transfer has needed it" : "not tried");
    }
    if (reason.empty() && pairing_.info()) {
      if (const std::string remark = backend->remark(*pairing_.info()); !remark.empty()) add_line(remark);
    }
    for (const auto& [factory, link] : failover_.links()) {
      if (link->transport() == type.name) std::ranges::for_each(link->condition(), add_line);
    }
  }
  return text;
}

}  // namespace crossdock
