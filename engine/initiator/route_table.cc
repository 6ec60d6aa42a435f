#include "engine/initiator/route_table.h"

#include "engine/endpoint/engine.h"
#include "engine/initiator/failover.h"
#include "engine/rdma/rail_link.h"
#include "engine/stream/stream_link.h"

namespace crossdock {

/// The way down the ranking of backends, for one choice.
struct Search {
  std::shared_ptr<Choice> choice;
  ImportRequest request;
  Credential credential;
  std::uint32_t index = 0;  ///< Of the buffer, in the ticket's grant.
  std::size_t rank = 0;
  decltype(PeerState::choices)::key_type key;
  Duration lifetime{};  ///< For its choice, should a route fail.
  std::vector<std::string> reasons;
  std::vector<std::string> surprises;  ///< The reasons that a user would not expect.

  std::string memories() const {
    const MemoryKind kind = request.remote.kind;
    return fmt::format("{} here, {}{} there", request.local.name(),
                       kind == MemoryKind::cuda ? "cuda" : Place{kind}.name(),
                       kind != MemoryKind::cuda && request.remote.mappable ? " (allocated)" : "");
  }
};

namespace {

// After a route has failed, how long the next best serves before it is tried again. Each failure lengthens that.
constexpr Duration kFirstLifetime = 1s;
constexpr Duration kLongestLifetime = 10min;
constexpr Duration kLifetimeOfRefusal = 100ms;

bool has_expired(Instant time) { return time != kNever && Clock::now() >= time; }

void locate_ticket(const Grant& grant, Routing& routing) {
  routing.only = routing.choices.empty() ? nullptr : routing.choices.front()->route.link;
  for (const auto& choice : routing.choices) {
    if (choice->route.link != routing.only) routing.only = nullptr;
  }
  for (Pattern pattern : grant.layout.patterns()) {
    const RemoteBuffer& buffer = grant.buffers[pattern.tag];
    const std::uint32_t kind = buffer.kind == MemoryKind::cuda ? buffer.device + 1U : 0;
    routing.kinds.append(Pattern::run(pattern.start, pattern.nbytes(), kind));
    if (!routing.only) routing.zones.append(Pattern::run(pattern.start, pattern.nbytes(), pattern.tag));
    pattern.shift(routing.choices[pattern.tag]->route.address);
    routing.located.append(std::move(pattern));
  }
}

}  // namespace

std::shared_ptr<RemoteState> Router::open(Ticket ticket) {
  const std::shared_ptr<PeerState> peer = core_.connections.peer(ticket.owner, ticket.owner_name, ticket.owner_address);
  auto holding = std::make_shared<RemoteState>(peer, std::move(ticket));
  peer->holdings.add(holding->ticket.credential.id, holding);
  peer->introduction = holding->ticket.credential;
  confirm(holding);
  return holding;
}

bool Router::confirm(const std::shared_ptr<RemoteState>& holding) {
  if (holding->denied) throw Error(*holding->denied);
  if (holding->grant) return true;
  if (holding->opening) return false;
  const Credential& credential = holding->ticket.credential;
  const auto claim = std::make_shared<InflightCount>(core_.page, credential.id);
  holding->opening = true;
  holding->peer->calls.call(CallKind::open, Writer().put(credential).put(claim->slot()).take(),
                            [this, weak = std::weak_ptr(holding), claim](const Answer& answer) {
                              if (const auto opened = weak.lock()) on_grant(*opened, claim, answer);
                            });
  return false;
}

void Router::on_grant(RemoteState& holding, const std::shared_ptr<InflightCount>& claim, const Answer& answer) {
  holding.opening = false;
  core_.transfers.stir(*holding.peer);
  if (answer.error) {
    // Only a refusal of the ticket is final. A lack of memory, say, fails just the transfers that wait now, and a
    // lost connection has failed those by itself.
    if (answer.session && answer.error->fault() == Fault::access_denied) {
      holding.denied = answer.error;
    } else if (answer.session || answer.error->fault() == Fault::failed) {
      core_.transfers.fail_all(core_.transfers.users_of(&holding), *answer.error);
    }
    return;
  }
  Grant grant = Grant::read(answer.frame->body);
  if (grant.layout.nbytes() != holding.ticket.nbytes()) {
    holding.denied.emplace(Fault::access_denied, "the ticket has been altered");
    return;
  }
  if (holding.released || holding.denied) return;
  claim->set_owner(answer.session->page());
  if (grant.drained) holding.peer->drainable_claims.add(claim->ticket(), claim);
  holding.placement = std::make_shared<Placement>(grant);
  holding.grant = std::move(grant);
  holding.claim = claim;
}

std::vector<Credential> Router::introductions(PeerState& peer) {
  std::vector<Credential> tickets;
  if (peer.introduction.id != TicketId{}) tickets.push_back(peer.introduction);
  for (const auto& holding : peer.holdings.some((peer.refused_ticket ? Hello::kMaxTickets : 1) - tickets.size())) {
    tickets.push_back(holding->ticket.credential);
  }
  return tickets;
}

void Router::deny(PeerState& peer, TicketId ticket, const Error& error) {
  for (const auto& holding : peer.holdings.take(ticket)) {
    holding->denied = error;
    holding->drop_grant();
  }
  if (peer.introduction.id == ticket) peer.introduction = {};
  core_.transfers.stir(peer);
}

std::function<bool()> Router::drain(PeerState& peer, TicketId ticket, const Error& why) {
  const std::vector<std::shared_ptr<InflightCount>> claims = peer.drainable_claims.of(ticket);
  for (const auto& claim : claims) claim->recall();
  deny(peer, ticket, why);
  // What a failed rail carried may still be in the network, until the owner has closed its end.
  return [claims, &peer] { return std::ranges::all_of(claims, &InflightCount::idle) && fenced(peer); };
}

void Router::forget(PeerState& peer, BufferId buffer) {
  std::vector<std::shared_ptr<Choice>> dropped;
  for (auto at = peer.choices.lower_bound({buffer, false, {}, 0});
       at != peer.choices.end() && std::get<BufferId>(at->first) == buffer; at = peer.choices.erase(at)) {
    for (const auto& holding : dropped.emplace_back(at->second)->users.some()) {
      if (!holding->denied) holding->denied = revoked_ticket();
      holding->drop_grant();
    }
  }
  core_.discard(std::move(dropped));
  core_.transfers.stir(peer);
}

void Router::drop_grants(PeerState& peer) {
  for (const auto& holding : peer.holdings.some()) holding->drop_grant();
  // The owner closes its rails with the connection. Their sub_transfers are routed anew, before they meet a claim that
  // is cut off.
  if (std::ranges::any_of(peer.links, [](const auto& link) { return link.first.second; })) {
    interrupt_links(peer);
    core_.defer([alive = peer.shared_from_this()] { resume_links(*alive); });
  }
  for (const auto& claim : peer.drainable_claims.some()) claim->cut_off();
  core_.discard(std::pair(std::exchange(peer.choices, {}), std::exchange(peer.searches, {})));
  peer.imported = {};
  core_.transfers.stir(peer);
}

std::shared_ptr<const Routing> Router::routing(const std::shared_ptr<RemoteState>& holding, Place local,
                                               BackendSet avoided) {
  const auto is_wanted = [&](const Routing& routing) { return routing.local == local && routing.avoided == avoided; };
  for (auto known = holding->routings.begin(); known != holding->routings.end(); ++known) {
    if (!is_wanted(**known)) continue;
    if (!has_expired((*known)->expires)) return *known;
    core_.discard(std::move(*known));
    holding->routings.erase(known);
    break;
  }
  if (const auto draft = std::ranges::find_if(holding->drafts, is_wanted); draft != holding->drafts.end()) {
    if (!extend(holding, *draft)) return nullptr;
    Routing complete = std::move(*draft);
    holding->drafts.erase(draft);
    return assemble(*holding, std::move(complete));
  }
  Routing draft;
  draft.local = local;
  draft.avoided = avoided;
  if (extend(holding, draft)) return assemble(*holding, std::move(draft));
  // The searches for all of its buffers then follow each other with no pause.
  for (std::size_t index = draft.choices.size(); index < holding->grant.value().buffers.size(); ++index) {
    choose(holding, static_cast<std::uint32_t>(index), local, 0);
  }
  holding->drafts.push_back(std::move(draft));
  return nullptr;
}

bool Router::extend(const std::shared_ptr<RemoteState>& holding, Routing& draft) {
  while (draft.choices.size() < holding->grant.value().buffers.size()) {
    const auto index = static_cast<std::uint32_t>(draft.choices.size());
    std::shared_ptr<Choice> choice = choose(holding, index, draft.local, 0);
    for (; choice->route.link && (draft.avoided >> choice->rank & 1) != 0;
         choice = choose(holding, index, draft.local, choice->rank + 1)) {
      draft.passed_over |= 1U << choice->rank;
    }
    if (!choice->settled) return false;
    if (choice->route.mapping && (index == 0 || draft.choices.back() != choice)) {
      choice->users.add(holding->ticket.credential.id, holding);
    }
    draft.choices.push_back(std::move(choice));
  }
  return true;
}

std::shared_ptr<const Routing> Router::assemble(RemoteState& holding, Routing routing) {
  const Grant& grant = holding.grant.value();
  for (std::size_t index = 0; index < grant.buffers.size(); ++index) {
    const RemoteBuffer& now = grant.buffers[index];
    const RemoteBuffer& then = routing.choices[index]->buffer;
    if (now.lent != then.lent || (now.lent && now.mappable && now.size != then.size) ||
        (allows(grant.access, Access::write) && !now.writable)) {
      throw Malformed("a buffer has changed");
    }
  }
  for (const auto& choice : routing.choices) {
    if (choice->lifetime && choice->expires == kNever) {
      choice->expires = Clock::now() + (choice->route.link ? *choice->lifetime : kLifetimeOfRefusal);
    }
    routing.expires = std::min(routing.expires, choice->expires);
    if (!choice->route.link) continue;
    Stats::Transport& counts = core_.meter.of(choice->route.link->transport());
    ++(std::exchange(choice->used, true) ? counts.route_cache.hits : counts.route_cache.misses);
  }
  routing.credential = holding.ticket.credential;
  routing.claim = holding.claim;
  locate_ticket(grant, routing);
  return holding.routings.emplace_back(std::make_shared<Routing>(std::move(routing)));
}

std::shared_ptr<Choice> Router::choose(const std::shared_ptr<RemoteState>& holding, std::uint32_t index, Place local,
                                       std::size_t first_rank) {
  PeerState& peer = *holding->peer;
  const RemoteBuffer& buffer = holding->grant.value().buffers[index];
  // Memory that isn't lent takes one route whichever buffer it is in, so it leaves no entry behind for each.
  const bool pooled = !buffer.lent && buffer.named();
  const BufferId id = pooled ? BufferId{~static_cast<std::uint64_t>(buffer.kind)} : buffer.id;
  const std::tuple key(id, buffer.writable, local, first_rank);
  std::shared_ptr<Choice>& choice = peer.choices[key];
  if (choice && !has_expired(choice->expires)) return choice;

  const Duration lifetime = choice ? std::min(4 * choice->lifetime.value(), kLongestLifetime) : kFirstLifetime;
  if (choice) core_.discard(std::move(choice));
  choice = std::make_shared<Choice>();
  choice->buffer = buffer;
  const auto search = std::make_shared<Search>(choice, ImportRequest{peer.acquaintance.value(), local, buffer},
                                               holding->ticket.credential, index, first_rank, key, lifetime);
  if (!narrow(peer, *search)) {
    // One at a time, which bounds the descriptors in flight.
    peer.searches.push_back(search);
    if (peer.searches.size() == 1) ask_for_offer(peer);
  }
  return choice;
}

// Goes down the ranking as far as it can without the owner. Returns whether that settled the choice.
bool Router::narrow(PeerState& peer, Search& search) {
  while (search.rank < core_.backends.size()) {
    const Backend& backend = *core_.backends[search.rank];
    std::string obstacle = peer_obstacle(backend, search.request.peer);
    if (obstacle.empty()) obstacle = backend.memory_obstacle(search.request);
    if (!obstacle.empty()) {
      reject(peer, search, obstacle, false);
    } else if (backend.needs_offer(search.request)) {
      return false;
    } else {
      settle(peer, search, {});
      return true;
    }
  }
  search.choice->refusal =
      fmt::format("no transport joins {} ({})", search.memories(), fmt::join(search.reasons, "; "));
  search.choice->settled = true;
  return true;
}

void Router::ask_for_offer(PeerState& peer) {
  const std::shared_ptr<Search>& search = peer.searches.front();
  Writer out;
  out.put(search->credential)
      .put(search->index)
      .put(search->request.position)
      .text(core_.backends[search->rank]->name());
  peer.calls.call(CallKind::describe, out.take(), [this, &peer, weak = std::weak_ptr(search)](const Answer& answer) {
    const std::shared_ptr<Search> asked = weak.lock();
    if (!peer.searches.empty() && peer.searches.front() == asked) on_offer(peer, asked, answer);
  });
}

void Router::on_offer(PeerState& peer, const std::shared_ptr<Search>& search, const Answer& answer) {
  if (answer.error && answer.session && answer.error->fault() != Fault::access_denied) {
    return on_attempt(peer, search, {}, answer.error->what());
  }
  if (answer.error) {
    // That says nothing of the buffer: another ticket, or a later transfer, asks again.
    if (answer.session) deny(peer, search->credential.id, *answer.error);
    const auto listed = peer.choices.find(search->key);
    if (listed != peer.choices.end() && listed->second == search->choice) peer.choices.erase(listed);
    return finish_search(peer);
  }
  peer.imported = kNever;
  const auto offer =
      std::make_shared<MemoryHandle>(std::string(answer.frame->body.rest()), std::move(answer.frame->descriptors));
  core_.blocking_pool.post(
      [this, owner = peer.shared_from_this(), search, offer, backend = core_.backends[search->rank].get()] {
        std::optional<Route> route;
        std::string failure;
        try {
          route = backend->reach(search->request, *offer);
        } catch (const std::exception& error) {
          failure = error.what();
        }
        const std::scoped_lock lock(core_.mutex);
        if (owner->searches.empty() || owner->searches.front() != search) return;
        owner->imported = Clock::now();
        on_attempt(*owner, search, std::move(route), failure);
      });
}

void Router::on_attempt(PeerState& peer, const std::shared_ptr<Search>& search, std::optional<Route> route,
                        const std::string& failure) {
  if (route) {
    settle(peer, *search, std::move(*route));
  } else if (!failure.empty()) {
    reject(peer, *search, failure, true);
    narrow(peer, *search);
  }
  search->choice->settled ? finish_search(peer) : ask_for_offer(peer);
}

void Router::finish_search(PeerState& peer) {
  core_.discard(std::move(peer.searches.front()));
  peer.searches.pop_front();
  if (!peer.searches.empty()) ask_for_offer(peer);
  core_.transfers.stir(peer);
}

void Router::reject(PeerState& peer, Search& search, const std::string& reason, bool tried) const {
  const std::string_view name = core_.backends[search.rank++]->name();
  peer.verdicts[name].insert(fmt::format("not for {}: {}", search.memories(), reason));
  search.reasons.push_back(fmt::format("{}: {}", name, reason));
  if (tried) {
    search.surprises.push_back(search.reasons.back());
    search.choice->lifetime = search.lifetime;
  }
  search.request.position = 0;
  if (search.request.partial) core_.discard(std::move(search.request.partial));
}

void Router::settle(PeerState& peer, Search& search, Route route) {
  Backend& backend = *core_.backends[search.rank];
  if (!route.link) route.link = &link(peer, backend, route.by_rails);
  const std::string how = fmt::format("{}, by the {} path", search.memories(), route.link->path());
  peer.verdicts[backend.name()].insert(
      fmt::format("chosen for {}{}{}", how, route.detour.empty() ? "" : ": ", route.detour));
  if (!route.detour.empty()) search.surprises.push_back(route.detour);
  if (!search.surprises.empty()) {
    peer.warn(fmt::format("transfers with {} fall back to {} for {} ({})", peer.label(), backend.name(), how,
                          fmt::join(search.surprises, "; ")));
  }
  search.choice->rank = search.rank;
  search.choice->route = std::move(route);
  search.choice->settled = true;
}

PeerLink& Router::link(PeerState& peer, Backend& backend, bool by_rails) {
  const std::pair key(&backend, by_rails);
  if (const auto known = peer.links.find(key); known != peer.links.end()) return *known->second;
  if (by_rails) return *(peer.links[key] = std::make_unique<RailLink>(peer, backend));
  return *(peer.links[key] = std::make_unique<StreamLink>(peer, backend));
}

std::string Router::peer_obstacle(const Backend& backend, const PeerInfo& peer) {
  if (std::ranges::count(peer.transports, backend.name()) > 0) return backend.peer_obstacle(peer);
  return fmt::format("the peer has only {}", fmt::join(peer.transports, ", "));
}

void Router::require_common_transport(const PeerInfo& peer) const {
  std::vector<std::string> reasons;
  for (const auto& backend : core_.backends) {
    const std::string obstacle = peer_obstacle(*backend, peer);
    if (obstacle.empty()) return;
    reasons.push_back(fmt::format("{}: {}", backend->name(), obstacle));
  }
  throw Error(Fault::no_route,
              fmt::format("no transport reaches it ({}); allow tcp on both sides", fmt::join(reasons, "; ")));
}

std::string Router::explain(const PeerState& peer) const {
  std::string text = fmt::format("{} at {}: ", peer.label(), printable(peer.address));
  if (peer.session) {
    text += peer.session->acquaintance().local ? "connected by a local socket" : "connected by TCP";
  } else {
    text += fmt::format("not connected{}{}", peer.trouble.empty() ? "" : ": ", peer.trouble);
  }
  for (const BackendType& type : backend_types()) {
    const Backend* backend = core_.backend_named(type.name);
    const auto verdicts = peer.verdicts.find(type.name);
    std::string obstacle = backend ? "" : "not among this endpoint's transports";
    if (core_.obstacles.contains(type.name)) obstacle = core_.obstacles.at(type.name);
    if (backend && peer.acquaintance) obstacle = peer_obstacle(*backend, *peer.acquaintance);

    text += fmt::format("\n  {}: ", type.name);
    if (!obstacle.empty()) {
      text += fmt::format("not used: {}", obstacle);
    } else if (verdicts != peer.verdicts.end()) {
      text += fmt::format("{}", fmt::join(verdicts->second, fmt::format("\n  {}: ", type.name)));
    } else {
      text += peer.acquaintance ? "available; no transfer has needed it" : "not tried";
    }
    for (const auto& [key, link] : peer.links) {
      if (key.first != backend) continue;
      for (const std::string& line : link->condition()) text += fmt::format("\n  {}: {}", type.name, line);
    }
  }
  return text;
}

}  // namespace crossdock
