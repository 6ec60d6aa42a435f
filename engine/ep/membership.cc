#include "engine/ep/membership.h"

#include <numeric>

#include "engine/device/gpu.h"
#include "engine/ep/agreement.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock::ep {
namespace {

constexpr std::size_t kMaxText = 1 << 16;
constexpr char kMapsDevice = 1;
constexpr char kMapsHost = 2;

Place host_side_of(Place place) { return {place.on_gpu() ? MemoryKind::pinned : MemoryKind::host}; }

void await(const Transfer& transfer, const Poll& poll) {
  try {
    while (!transfer.wait_for(kPollInterval)) poll();
  } catch (...) {
    transfer.cancel();
    throw;
  }
  transfer.wait();
}

std::optional<Loan> map_memory(Endpoint& endpoint, const Remote& remote, Place place, const Poll& poll) {
  // `map` would wait for the owner too, but without polling.
  await(endpoint.read(remote.slice(0, 0), {}), poll);
  return endpoint.map(remote, place);
}

// Memory on a GPU is reached by another transport than memory on the host, and only the first is sure to be needed.
std::optional<Loan> map_if_routed(Endpoint& endpoint, const Remote& remote, Place place, const Poll& poll) {
  try {
    return map_memory(endpoint, remote, place, poll);
  } catch (const Error& error) {
    if (error.fault() != Fault::no_route) throw;
    return {};
  }
}

}  // namespace

Membership::Membership(Endpoint& endpoint, const ExpertOptions& options, const AllGather& all_gather,
                       const Poll& poll) {
  geometry.emplace(options, find_nodes(endpoint, options, all_gather, poll), endpoint.timeout());
  share_buffers(endpoint, options, all_gather, poll);
}

std::string Membership::share(Endpoint& endpoint, const Region& region) {
  return tickets.emplace_back(endpoint.export_span(region));
}

std::vector<int> Membership::find_nodes(Endpoint& endpoint, const ExpertOptions& options, const AllGather& all_gather,
                                        const Poll& poll) {
  const Place place = options.place;
  std::string uuid;
  const std::vector<std::string> cards = exchange(all_gather, options.rank, [&] {
    flags = endpoint.allocate(sizeof(Flags), place);
    desk = endpoint.allocate(sizeof(Desk), host_side_of(place));
    if (place.on_gpu()) uuid = gpu().devices()[static_cast<std::size_t>(place.device)].uuid;
    return Writer().text(uuid).text(options.node).text(share(endpoint, *flags)).text(share(endpoint, *desk)).take();
  });

  const std::vector<std::string> reaches = exchange(all_gather, options.rank, [&] {
    std::string reach;
    for (const std::string& card : cards) {
      Reader in(card);
      ranks_on_this_gpu += in.text(kMaxText) == uuid ? 1 : 0;
      const bool may_map = in.text(kMaxText) == options.node && std::ssize(reach) != options.rank;
      const std::string_view their_flags = in.text(kMaxText);
      Member& member = members.emplace_back(endpoint.open(in.text(kMaxText)));
      if (may_map) member.flags_loan = map_if_routed(endpoint, endpoint.open(their_flags), place, poll);
      const bool maps_host = member.flags_loan && map_if_routed(endpoint, member.desk, place, poll);
      reach += static_cast<char>((member.flags_loan ? kMapsDevice : 0) | (maps_host ? kMapsHost : 0));
    }
    return reach;
  });

  std::vector<int> nodes = group_into_nodes(reaches, kMapsDevice);
  if (std::ranges::max(nodes) == 0) return nodes;
  // A gateway that is masked would take other ranks' tokens with it.
  if (!options.mask_failures) return group_into_nodes(reaches, kMapsDevice | kMapsHost);
  std::iota(nodes.begin(), nodes.end(), 0);
  return nodes;
}

void Membership::share_buffers(Endpoint& endpoint, const ExpertOptions& options, const AllGather& all_gather,
                               const Poll& poll) {
  const int rank = options.rank;
  const bool relays = geometry->shape().nodes > 1;
  const std::vector<std::string> cards = exchange(all_gather, rank, [&] {
    const std::int64_t pool_at = geometry->pool_at(rank);
    arena = endpoint.allocate(static_cast<std::uint64_t>(pool_at + geometry->pool_bytes()), options.place);
    Memory memory = arena->memory();
    memory.data = static_cast<char*>(memory.data) + pool_at;
    memory.nbytes = static_cast<std::uint64_t>(geometry->pool_bytes());
    pool = std::make_shared<Pool>(std::move(memory));
    if (relays)
      relay = endpoint.allocate(static_cast<std::uint64_t>(geometry->relay_bytes(rank)), host_side_of(options.place));
    return Writer().text(share(endpoint, *arena)).text(relays ? share(endpoint, *relay) : "").take();
  });

  exchange(all_gather, rank, [&] {
    for (int other = 0; other < std::ssize(cards); ++other) {
      Member& member = members[static_cast<std::size_t>(other)];
      Reader in(cards[static_cast<std::size_t>(other)]);
      const std::string_view their_arena = in.text(kMaxText);
      if (other == rank) continue;
      if (relays) member.relay = endpoint.open(in.text(kMaxText));
      if (geometry->node_of(other) != geometry->node_of(rank)) {
        member.flags_loan.reset();
        // Finds the route and connects now, so that a transport which can't carry it fails here.
        const std::uint64_t unused = offsetof(Flags, alarm);
        await(endpoint.read(member.relay->slice(unused, unused + 8), relay->slice(unused, unused + 8)), poll);
        continue;
      }
      member.arena_loan = map_memory(endpoint, endpoint.open(their_arena), options.place, poll);
      if (relays) member.relay_loan = map_memory(endpoint, *member.relay, options.place, poll);
      if (!member.arena_loan || (relays && !member.relay_loan)) {
        throw Error(Fault::failed,
                    fmt::format("the buffers of rank {} can't be mapped: {}", other, peer_of(member.desk).explain()));
      }
    }
    return "";
  });
}

char* Membership::address_in(int rank, const std::optional<Region>& own, std::optional<Loan> Member::* theirs) const {
  if (rank == geometry->shape().rank) return static_cast<char*>(own->memory().data);
  return static_cast<char*>((members[static_cast<std::size_t>(rank)].*theirs)->data());
}

Contact Membership::contact_with(int rank) const {
  const Geometry& map = *geometry;
  const int self = map.shape().rank;
  const int here = map.node_of(self);
  const int there = map.node_of(rank);
  const auto relay_of = [&](int owner) { return address_in(owner, relay, &Member::relay_loan); };
  const auto flag_in = [&](char* bytes) { return &reinterpret_cast<Flags*>(bytes)->sent[0][rank]; };
  Contact contact{.node = there,
                  .replier = there == here ? self : map.gateway(self, there),
                  .gateway = there == here ? rank : map.gateway(rank, here)};

  if (there == here) {
    contact.flags = reinterpret_cast<Flags*>(address_in(rank, flags, &Member::flags_loan));
    contact.arena = address_in(rank, arena, &Member::arena_loan);
    contact.parcel_flag = flag_in(address_in(self, flags, &Member::flags_loan));
    for (int slot = 0; slot < kSlots; ++slot) {
      contact.slots[slot] = contact.arena + map.slot_at(rank, slot);
      // On the host, one copy of the tokens serves near ranks and far ones.
      contact.parcels[slot] =
          relay && !arena->place().on_gpu() ? relay_of(rank) + map.far_parcel_at(slot) : contact.slots[slot];
      if (relay && rank == self)
        contact.replies[slot] = contact.answers[slot] = contact.arena + map.own_answer_at(self, slot);
    }
    return contact;
  }

  const int gateway = contact.gateway;
  contact.parcel_flag = flag_in(relay_of(gateway));
  if (contact.replier == rank) contact.reply_flag = flag_in(relay_of(self));
  for (int slot = 0; slot < kSlots; ++slot) {
    contact.parcels[slot] = relay_of(gateway) + map.parcel_at(rank, here, slot);
    if (gateway == self) contact.answers[slot] = relay_of(self) + map.answer_at(rank, here, slot);
    if (contact.replier == rank) contact.replies[slot] = relay_of(self) + map.reply_at(self, there, slot);
  }
  return contact;
}

std::unique_ptr<State> Membership::first_state() const {
  auto state = std::make_unique<State>();
  state->desk = &own_desk();
  for (int rank = 0; rank < std::ssize(members); ++rank) state->contacts[rank] = contact_with(rank);
  for (int slot = 0; slot < kSlots; ++slot) {
    state->far_parcels[slot] = relay ? static_cast<char*>(relay->memory().data) + geometry->far_parcel_at(slot)
                                     : state->contacts[geometry->shape().rank].parcels[slot];
  }
  return state;
}

std::int64_t Membership::buffer_bytes() const {
  return static_cast<std::int64_t>(flags->nbytes() + desk->nbytes() + arena->nbytes() + (relay ? relay->nbytes() : 0));
}

}  // namespace crossdock::ep
