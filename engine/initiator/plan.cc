#include "engine/initiator/plan.h"

#include <algorithm>
#include <map>

#include "crossdock/limits.h"

namespace crossdock {
namespace {

// Every Target of a sub-transfer came from the route table.
const TicketRoute& route_of(const std::shared_ptr<const Target>& target) {
  return static_cast<const TicketRoute&>(*target);
}

}  // namespace

/// Plans a transfer that mixes kinds of memory on either side.
class Planner::Splitter {
 public:
  Splitter(Planner& planner, PeerTransfer& transfer) : planner_(planner), transfer_(transfer) {}

  /// Returns false while a route is being sought, or is down.
  bool add(const Pattern& local) {
    const PeerTransfer::Request& request = transfer_.request;
    const Place place = request.regions[local.tag]->place;
    const auto [targets, is_new] = targets_.try_emplace(place);
    if (is_new) targets->second = planner_.route_tickets(transfer_, place);
    if (targets->second.empty()) return false;

    std::uint64_t offset = local.start;
    const Layout wanted = request.remote.slice(offset, local.nbytes());
    for (const Pattern& remote : wanted.patterns()) {
      const TicketRoute& route = route_of(targets->second[remote.tag]);
      const Layout parts = split_by_buffer(route, remote);
      for (Pattern part : parts.patterns()) {
        Link* link = route.only_link ? route.only_link : route.buffers[part.tag]->route.link;
        if (!link) {
          planner_.await_outage(transfer_, route, *route.buffers[part.tag]);
          return false;
        }
        SubTransfer& sub_transfer = sub_transfer_for(link, place);
        sub_transfer.local.append_slice(request.local, offset, part.nbytes());
        offset += part.nbytes();
        part.tag = remote.tag;
        sub_transfer.remote.append(std::move(part));
      }
    }
    return true;
  }

  SubTransfers finish() const {
    SubTransfers all;
    for (const auto& sub_transfer : sub_transfers_) {
      planner_.fall_back_if_declined(*sub_transfer);
      all.push_back(sub_transfer);
    }
    return all;
  }

 private:
  static Layout split_by_buffer(const TicketRoute& route, const Pattern& remote) {
    if (route.only_link) return Layout(remote);
    Layout parts;
    if (parts.append_selection(route.by_buffer, remote, limits::kSegments)) return parts;
    throw Error(Fault::limit_exceeded,
                fmt::format("it falls into more than {} segments", group_digits(limits::kSegments)));
  }

  SubTransfer& sub_transfer_for(Link* link, Place place) {
    for (const auto& sub_transfer : sub_transfers_) {
      if (sub_transfer->link == link && sub_transfer->place == place) return *sub_transfer;
    }
    return *sub_transfers_.emplace_back(planner_.make_sub_transfer(transfer_, link, place, targets_.at(place)));
  }

  Planner& planner_;
  PeerTransfer& transfer_;
  std::map<Place, Targets> targets_;
  std::vector<std::shared_ptr<SubTransfer>> sub_transfers_;
};

SubTransfers Planner::plan_data(PeerTransfer& transfer) {
  // Short transfers may all fall between the ticks that would try a failed link again.
  if (failover_.down() != 0) pairing_.peer().defer([this] { failover_.progress_links(Clock::now()); });

  PeerTransfer::Request& request = transfer.request;
  const Place place = request.regions.front()->place;
  if (std::ranges::all_of(request.regions, [&](const auto& region) { return region->place == place; })) {
    Targets targets = route_tickets(transfer, place);
    if (targets.empty()) return {};
    Link* link = route_of(targets.front()).only_link;
    if (link && std::ranges::all_of(targets, [&](const auto& target) { return route_of(target).only_link == link; })) {
      std::shared_ptr<SubTransfer> whole = make_sub_transfer(transfer, link, place, std::move(targets));
      whole->local = std::move(request.local);
      whole->remote = std::move(request.remote);
      fall_back_if_declined(*whole);
      return SubTransfers(std::move(whole));
    }
  }

  Splitter splitter(*this, transfer);
  for (const Pattern& local : request.local.patterns()) {
    if (!splitter.add(local)) return {};
  }
  return splitter.finish();
}

// It asks for every ticket's route, so that they are sought together, and returns none unless all are settled.
Planner::Targets Planner::route_tickets(const PeerTransfer& transfer, Place place) {
  Targets targets;
  const BackendSet avoided = failover_.down() | transfer.excluded;
  for (const auto& remote : transfer.request.remotes) targets.push_back(routes_.route(remote, place, avoided));
  if (std::ranges::count(targets, nullptr) > 0) targets.clear();
  return targets;
}

std::shared_ptr<SubTransfer> Planner::make_sub_transfer(PeerTransfer& transfer, Link* link, Place place,
                                                        Targets targets) {
  auto sub_transfer = std::make_shared<SubTransfer>();
  sub_transfer->guard = {transfer.shared_from_this(), &transfer.guard};
  sub_transfer->action = transfer.kind == PeerTransfer::Kind::read ? Action::read : Action::write;
  sub_transfer->may_compress = transfer.may_compress;
  sub_transfer->place = place;
  sub_transfer->targets = std::move(targets);
  sub_transfer->regions = &transfer.request.regions;
  sub_transfer->link = link;
  sub_transfer->host = &failover_;
  sub_transfer->transfer = &transfer;
  return sub_transfer;
}

void Planner::fall_back_if_declined(SubTransfer& sub_transfer) {
  if (!sub_transfer.link->declines(sub_transfer)) return;
  sub_transfer.link =
      &failover_.link(*pairing_.endpoint().backends().find(sub_transfer.link->transport())->messaging());
}

// The buffer has no route now. This throws unless one may come back.
void Planner::await_outage(PeerTransfer& transfer, const TicketRoute& route, const BufferRoute& buffer) const {
  std::vector<std::string> reasons;
  if ((route.passed_over & transfer.excluded) != 0) reasons.push_back(transfer.why_excluded);
  for (const auto& [factory, link] : failover_.links()) {
    const BackendSet backend = pairing_.endpoint().backends().only(link->transport());
    if (!link->outage() || (route.passed_over & ~transfer.excluded & backend) == 0) continue;
    transfer.awaits_outage |= link->outage()->fault() != Fault::no_route;
    reasons.push_back(fmt::format("{}: {}", link->transport(), link->outage()->what()));
  }
  if (transfer.awaits_outage) return;
  throw Error(Fault::no_route,
              reasons.empty() ? buffer.refusal : fmt::format("no transport is left ({})", fmt::join(reasons, "; ")));
}

// Returns where this side would run the atomic, if it can. A process that has done no GPU work doesn't start CUDA for
// the sake of one word.
std::optional<Place> Planner::place_for_atomic(const PeerTransfer& transfer, const RemoteBuffer& buffer) const {
  if (!buffer.lent) return {};
  if (buffer.kind != MemoryKind::cuda) {
    const PeerInfo& owner = pairing_.info().value();
    const bool mapped = (buffer.mappable && owner.local) || owner.same_process;
    return mapped ? std::optional(Place{}) : std::nullopt;
  }
  for (const auto& region : transfer.request.regions) {
    if (region->place.on_gpu()) return region->place;
  }
  const int device = started_gpu() ? started_gpu()->prepared_device() : -1;
  return device >= 0 ? std::optional(Place{MemoryKind::cuda, device}) : std::nullopt;
}

std::optional<std::shared_ptr<const SubTransfer>> Planner::plan_atomic(PeerTransfer& transfer) {
  const PeerTransfer::AtomicOp& operation = transfer.request.atomic.value();
  const Grant& grant = operation.remote->grant.value();
  const std::uint32_t index = grant.layout.find(operation.offset)->tag;
  const std::optional<Place> place = place_for_atomic(transfer, grant.buffers[index]);
  if (!place) return nullptr;

  const std::shared_ptr<const TicketRoute> ticket = routes_.route(operation.remote, *place, failover_.down());
  if (!ticket) return {};
  const Route& route = ticket->buffers[index]->route;
  if (!route.link || !route.link->maps_memory() || !route.native_atomics) return nullptr;

  locate_word(ticket->located, operation.offset);
  std::shared_ptr<SubTransfer> sub_transfer = make_sub_transfer(transfer, route.link, *place, Targets(ticket));
  sub_transfer->action = Action::atomic;
  sub_transfer->atomic = operation.atomic;
  sub_transfer->remote.append(Pattern::run(operation.offset, sizeof(std::uint64_t)));
  return sub_transfer;
}

}  // namespace crossdock
