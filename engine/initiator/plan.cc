#include "engine/initiator/plan.h"

#include "crossdock/limits.h"
#include "engine/endpoint/engine.h"

namespace crossdock {
namespace {

using Targets = decltype(SubTransfer::targets);

std::shared_ptr<SubTransfer> make_leg(TransferState& operation, Link* link, Place place, Targets targets) {
  auto sub_transfer = std::make_shared<SubTransfer>();
  sub_transfer->action = operation.kind == TransferState::Kind::read ? Action::read : Action::write;
  sub_transfer->place = place;
  sub_transfer->targets = std::move(targets);
  sub_transfer->link = link;
  sub_transfer->operation = operation.shared_from_this();
  sub_transfer->guard = {sub_transfer->operation, &operation.guard};
  return sub_transfer;
}

void choose_carrier(SubTransfer& sub_transfer) {
  if (!sub_transfer.link->declines(sub_transfer)) return;
  const TransferState& operation = *sub_transfer.operation;
  sub_transfer.link =
      &Router::link(*operation.peer, *operation.core->backend_named(sub_transfer.link->transport()), false);
}

// Empty unless all are settled. Asks for all, so that they are sought together.
Targets route_tickets(const TransferState& operation, Place place) {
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
  explicit Splitter(TransferState& operation) : operation_(operation) {}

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
        throw Error(Fault::limit_exceeded,
                    fmt::format("it falls into more than {} segments", group_digits(limits::kSegments)));
      }
      for (Pattern part : zoned.patterns()) {
        Link* link = routing.only ? routing.only : routing.choices[part.tag]->route.link;
        if (!link) return await_outage(routing, *routing.choices[part.tag]);
        SubTransfer& sub_transfer = leg_for(link, place);
        sub_transfer.local.append_slice(operation_.local, offset, part.nbytes());
        offset += part.nbytes();
        part.tag = remote.tag;
        sub_transfer.remote.append(std::move(part));
      }
    }
    return true;
  }

  SubTransfers sub_transfers() const {
    SubTransfers all;
    for (const auto& sub_transfer : legs_) {
      choose_carrier(*sub_transfer);
      all.push_back(sub_transfer);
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
      reasons.push_back(fmt::format("{}: {}", link->transport(), link->outage()->what()));
    }
    if (operation_.awaits_outage) return false;
    throw Error(Fault::no_route,
                reasons.empty() ? choice.refusal : fmt::format("no transport is left ({})", fmt::join(reasons, "; ")));
  }

  SubTransfer& leg_for(Link* link, Place place) {
    for (const auto& sub_transfer : legs_) {
      if (sub_transfer->link == link && sub_transfer->place == place) return *sub_transfer;
    }
    return *legs_.emplace_back(make_leg(operation_, link, place, targets_.at(place)));
  }

  TransferState& operation_;
  std::map<Place, Targets> targets_;
  std::vector<std::shared_ptr<SubTransfer>> legs_;
};

// A process that has done no GPU work doesn't start CUDA for the sake of one word.
std::optional<Place> place_for_word(const TransferState& operation, const RemoteBuffer& buffer) {
  if (!buffer.lent) return {};
  if (buffer.kind != MemoryKind::cuda) {
    const PeerInfo& owner = operation.peer->acquaintance.value();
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

SubTransfers plan_data(TransferState& operation) {
  // Short transfers may all fall between the ticks that would try a failed link again.
  if (operation.peer->down != 0) operation.core->defer([peer = operation.peer] { tend_links(*peer, Clock::now()); });
  const Place place = operation.regions.front()->place;
  if (std::ranges::all_of(operation.regions, [&](const auto& region) { return region->place == place; })) {
    Targets targets = route_tickets(operation, place);
    if (targets.empty()) return {};
    Link* link = routing_of(*targets.front()).only;
    if (link && std::ranges::all_of(targets, [&](const auto& target) { return routing_of(*target).only == link; })) {
      std::shared_ptr<SubTransfer> sub_transfer = make_leg(operation, link, place, std::move(targets));
      sub_transfer->local = std::move(operation.local);
      sub_transfer->remote = std::move(operation.remote);
      choose_carrier(*sub_transfer);
      return SubTransfers(std::move(sub_transfer));
    }
  }
  Splitter splitter(operation);
  for (const Pattern& local : operation.local.patterns()) {
    if (!splitter.add(local)) return {};
  }
  return splitter.sub_transfers();
}

std::optional<std::shared_ptr<const SubTransfer>> plan_word(TransferState& operation, const TransferState::Word& word) {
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
  std::shared_ptr<SubTransfer> sub_transfer = make_leg(operation, link, *place, Targets(routing));
  sub_transfer->action = Action::atomic;
  sub_transfer->atomic = word.atomic;
  sub_transfer->remote.append(Pattern::run(word.offset, sizeof(std::uint64_t)));
  return sub_transfer;
}

}  // namespace crossdock
