#include "engine/core/plan.h"

#include "crossdock/limits.h"
#include "engine/core/core.h"

namespace crossdock {
namespace {

using Targets = decltype(Leg::targets);

std::shared_ptr<Leg> make_leg(Operation& operation, Link* link, Place place, Targets targets) {
  auto leg = std::make_shared<Leg>();
  leg->action = operation.kind == Operation::Kind::read ? Action::read : Action::write;
  leg->place = place;
  leg->targets = std::move(targets);
  leg->link = link;
  leg->operation = operation.shared_from_this();
  leg->gate = {leg->operation, &operation.gate};
  return leg;
}

void choose_carrier(Leg& leg) {
  if (!leg.link->declines(leg)) return;
  const Operation& operation = *leg.operation;
  leg.link = &Router::link(*operation.peer, *operation.core->backend_named(leg.link->transport()), false);
}

// Empty unless all are settled. Asks for all, so that they are sought together.
Targets route_tickets(const Operation& operation, Place place) {
  Targets targets;
  const BackendSet avoided = operation.peer->down | operation.shunned;
  for (const auto& holding : operation.holdings)
    targets.push_back(operation.core->router.routing(holding, place, avoided));
  if (std::ranges::count(targets, nullptr) > 0) targets.clear();
  return targets;
}

/// For transfers that mix kinds of memory on either side.
class Splitter {
 public:
  explicit Splitter(Operation& operation) : operation_(operation) {}

  /// Returns false while a route is being sought, or is down.
  bool add(const Pattern& local) {
    const Place place = operation_.regions[local.tag]->place;
    const auto [entry, is_new] = targets_.try_emplace(place);
    if (is_new) entry->second = route_tickets(operation_, place);
    if (entry->second.empty()) return false;

    std::uint64_t offset = local.start;
    const Layout wanted = operation_.remote.slice(offset, local.nbytes());
    for (const Pattern& remote : wanted.patterns()) {
      const Routing& routing = routing_of(*entry->second[remote.tag]);
      Layout zoned;
      if (routing.only) {
        zoned.append(remote);
      } else if (!zoned.append_selection(routing.zones, remote, limits::kSegments)) {
        throw Error(Fault::limit_exceeded, cat("it falls into more than ", grouped(limits::kSegments), " segments"));
      }
      for (Pattern part : zoned.patterns()) {
        Link* link = routing.only ? routing.only : routing.choices[part.tag]->route.link;
        if (!link) return await_outage(routing, *routing.choices[part.tag]);
        Leg& leg = leg_for(link, place);
        leg.local.append_slice(operation_.local, offset, part.nbytes());
        offset += part.nbytes();
        part.tag = remote.tag;
        leg.remote.append(std::move(part));
      }
    }
    return true;
  }

  Legs legs() const {
    Legs all;
    for (const auto& leg : legs_) {
      choose_carrier(*leg);
      all.push_back(leg);
    }
    return all;
  }

 private:
  // There is no route now. Throws unless one may come back.
  bool await_outage(const Routing& routing, const Choice& choice) {
    std::vector<std::string> reasons;
    if ((routing.passed_over & operation_.shunned) != 0) reasons.push_back(operation_.why_shunned);
    for (const auto& [key, link] : operation_.peer->links) {
      const BackendSet backend = operation_.core->only(link->backend());
      if (!link->outage() || (routing.passed_over & ~operation_.shunned & backend) == 0) continue;
      operation_.awaits_outage |= link->outage()->fault() != Fault::no_route;
      reasons.push_back(cat(link->transport(), ": ", link->outage()->what()));
    }
    if (operation_.awaits_outage) return false;
    throw Error(Fault::no_route,
                reasons.empty() ? choice.refusal : cat("no transport is left (", joined(reasons, "; "), ")"));
  }

  Leg& leg_for(Link* link, Place place) {
    for (const auto& leg : legs_) {
      if (leg->link == link && leg->place == place) return *leg;
    }
    return *legs_.emplace_back(make_leg(operation_, link, place, targets_.at(place)));
  }

  Operation& operation_;
  std::map<Place, Targets> targets_;
  std::vector<std::shared_ptr<Leg>> legs_;
};

// A process that has done no GPU work doesn't start CUDA for the sake of one word.
std::optional<Place> place_for_word(const Operation& operation, const RemoteBuffer& buffer) {
  if (!buffer.lent) return {};
  if (buffer.kind != MemoryKind::cuda) {
    const Acquaintance& owner = operation.peer->acquaintance.value();
    const bool mapped = (buffer.mappable && owner.local) || owner.same_process;
    return mapped ? std::optional(Place{}) : std::nullopt;
  }
  for (const auto& region : operation.regions) {
    if (region->place.on_gpu()) return region->place;
  }
  const int device = started_gpu() ? started_gpu()->prepared_device() : -1;
  return device >= 0 ? std::optional(Place{MemoryKind::cuda, device}) : std::nullopt;
}

}  // namespace

Legs plan_data(Operation& operation) {
  // Short transfers may all fall between the ticks that would try a failed link again.
  if (operation.peer->down != 0) operation.core->defer([peer = operation.peer] { tend_links(*peer, Clock::now()); });
  const Place place = operation.regions.front()->place;
  if (std::ranges::all_of(operation.regions, [&](const auto& region) { return region->place == place; })) {
    Targets targets = route_tickets(operation, place);
    if (targets.empty()) return {};
    Link* link = routing_of(*targets.front()).only;
    if (link && std::ranges::all_of(targets, [&](const auto& target) { return routing_of(*target).only == link; })) {
      std::shared_ptr<Leg> leg = make_leg(operation, link, place, std::move(targets));
      leg->local = std::move(operation.local);
      leg->remote = std::move(operation.remote);
      choose_carrier(*leg);
      return Legs(std::move(leg));
    }
  }
  Splitter splitter(operation);
  for (const Pattern& local : operation.local.patterns()) {
    if (!splitter.add(local)) return {};
  }
  return splitter.legs();
}

std::optional<std::shared_ptr<const Leg>> plan_word(Operation& operation, const Operation::Word& word) {
  const Grant& grant = word.holding->grant.value();
  const std::uint32_t index = grant.layout.find(word.offset)->tag;
  const std::optional<Place> place = place_for_word(operation, grant.buffers[index]);
  if (!place) return nullptr;
  const std::shared_ptr<const Routing> routing =
      operation.core->router.routing(word.holding, *place, operation.peer->down);
  if (!routing) return {};
  const Route& route = routing->choices[index]->route;
  Link* link = route.link;
  if (!link || !link->maps_memory() || !route.native_atomics) return nullptr;

  locate_word(routing->located, word.offset);
  std::shared_ptr<Leg> leg = make_leg(operation, link, *place, Targets(routing));
  leg->action = Action::atomic;
  leg->atomic = word.atomic;
  leg->remote.append(Pattern::run(word.offset, sizeof(std::uint64_t)));
  return leg;
}

}  // namespace crossdock
