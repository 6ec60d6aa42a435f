#include "engine/ep/membership.h"

#include <numeric>

#include "crossdock/interrupt.h"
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

std::string gpu_uuid(Place place) {
  return place.on_gpu() ? gpu().devices()[static_cast<std::size_t>(place.device)].uuid : "";
}

void await_transfer(const Transfer& transfer, const Poll& poll) {
  try {
    while (!transfer.wait_for(kPollInterval)) poll();
  } catch (...) {
    transfer.cancel();
    throw;
  }
  transfer.wait();
}

std::optional<Loan> map_memory(Endpoint& endpoint, const Remote& remote, Place place, const Poll& poll) {
  // `map` waits for the owner without polling, so an empty read does that waiting first.
  await_transfer(endpoint.read(remote.slice(0, 0), {}), poll);
  return endpoint.map(remote, place);
}

// GPU memory and host memory are reached by different transports. A group may need only one of the two, so it is no
// error if the other has no route.
std::optional<Loan> map_if_routed(Endpoint& endpoint, const Remote& remote, Place place, const Poll& poll) {
  try {
    return map_memory(endpoint, remote, place, poll);
  } catch (const Error& error) {
    if (error.fault() != Fault::no_route) throw;
    return {};
  }
}

// An atomic may take a route of its own, and its first use imports the memory on the blocking pools of both ranks.
// During a step those may be freeing GPU memory, which waits for the very kernel that waits for the atomic. So each
// route that the proxy needs is found during the set-up, by adding zero.
void find_route_for_atomics(Endpoint& endpoint, const Remote& remote, std::uint64_t word, const Poll& poll) {
  await_transfer(endpoint.fetch_add(remote.slice(word, word + sizeof(u64)), 0), poll);
}

}  // namespace

Membership::Membership(std::optional<Endpoint>& endpoint, const GroupOptions& options, const AllGather& all_gather,
                       const Poll& poll, std::optional<Survivors> survivors)
    : survivors_(std::move(survivors)) {
  const std::vector<std::string> introductions = exchange(all_gather, options.rank, [&] {
    if (!endpoint) endpoint.emplace(options.endpoint);
    return introduce(*endpoint, options);
  });
  find_nodes(*endpoint, options, introductions, all_gather, poll);
  share_buffers(*endpoint, options, all_gather, poll);
  for (int rank = 0; rank < std::ssize(peers); ++rank) {
    if (is_absent(rank)) own_mailbox().gone[rank] = own_mailbox().masked[rank] = 1;
  }
}

std::string Membership::export_region(Endpoint& endpoint, const Region& region) {
  return tickets.emplace_back(endpoint.export_span(region));
}

std::string Membership::introduce(Endpoint& endpoint, const GroupOptions& options) {
  flags = endpoint.allocate(sizeof(Flags), options.place);
  mailbox = endpoint.allocate(sizeof(ProxyMailbox), host_side_of(options.place));
  return Writer()
      .text(gpu_uuid(options.place))
      .text(options.node)
      .text(export_region(endpoint, *flags))
      .text(export_region(endpoint, *mailbox))
      .take();
}

void Membership::find_nodes(Endpoint& endpoint, const GroupOptions& options,
                            const std::vector<std::string>& introductions, const AllGather& all_gather,
                            const Poll& poll) {
  const Place place = options.place;
  const std::string uuid = gpu_uuid(place);
  const std::vector<std::string> can_map = exchange(all_gather, options.rank, [&] {
    std::string mappable;
    for (const std::string& introduction : introductions) {
      PeerMemory& peer = peers.emplace_back();
      if (is_absent(static_cast<int>(mappable.size()))) {
        mappable += '\0';
        continue;
      }
      Reader in(introduction);
      ranks_on_this_gpu += in.text(kMaxText) == uuid ? 1 : 0;
      const bool may_map = in.text(kMaxText) == options.node && std::ssize(mappable) != options.rank;
      const std::string_view their_flags = in.text(kMaxText);
      peer.mailbox = endpoint.open(in.text(kMaxText));
      if (may_map) peer.flags_loan = map_if_routed(endpoint, endpoint.open(their_flags), place, poll);
      const bool maps_host = peer.flags_loan && map_if_routed(endpoint, *peer.mailbox, place, poll);
      mappable += static_cast<char>((peer.flags_loan ? kMapsDevice : 0) | (maps_host ? kMapsHost : 0));
    }
    return mappable;
  });

  std::vector<int> domains = group_into_nodes(can_map, kMapsDevice);
  const bool is_one_node = std::ranges::max(survivors_ ? survivors_->nodes : domains) == 0;
  std::vector<int> nodes(domains.size());
  if (is_one_node) {
    domains = nodes;
  } else if (options.mask_failures) {
    // Masking a gateway would lose other ranks' tokens too, so each rank becomes a node of its own. Ranks that map each
    // other's arenas are neighbours, and their rows still don't pass through the relays.
    std::iota(nodes.begin(), nodes.end(), 0);
  } else {
    // With several nodes, the ranks of a node must also map each other's relays, which are in host memory.
    domains = nodes = group_into_nodes(can_map, kMapsDevice | kMapsHost);
  }
  layout.emplace(options, std::move(nodes), std::move(domains), endpoint.timeout());
}

void Membership::share_buffers(Endpoint& endpoint, const GroupOptions& options, const AllGather& all_gather,
                               const Poll& poll) {
  const int rank = options.rank;
  const bool has_relay = layout->shape().nodes > 1;
  const std::vector<std::string> all_tickets = exchange(all_gather, rank, [&] {
    const std::int64_t pool_at = layout->pool_at(rank);
    arena = endpoint.allocate(static_cast<std::uint64_t>(pool_at + layout->pool_bytes()), options.place);
    Memory memory = arena->memory();
    memory.data = static_cast<char*>(memory.data) + pool_at;
    memory.nbytes = static_cast<std::uint64_t>(layout->pool_bytes());
    pool = std::make_shared<Pool>(std::move(memory));
    if (has_relay) {
      relay = endpoint.allocate(static_cast<std::uint64_t>(layout->relay_bytes(rank)), host_side_of(options.place));
      channels = std::make_unique<RelayChannels>(endpoint, *relay, layout->shape());
    }
    return Writer().text(export_region(endpoint, *arena)).text(has_relay ? export_region(endpoint, *relay) : "").take();
  });

  const std::vector<std::string> sends_by_nic = exchange(all_gather, rank, [&] {
    std::string by_nic(all_tickets.size(), '\0');
    for (int other = 0; other < std::ssize(all_tickets); ++other) {
      if (other == rank || is_absent(other)) continue;
      const auto index = static_cast<std::size_t>(other);
      Reader in(all_tickets[index]);
      const std::string_view their_arena = in.text(kMaxText);
      find_route_for_atomics(endpoint, *peers[index].mailbox, offsetof(ProxyMailbox, peer_failure), poll);
      if (has_relay) peers[index].relay = endpoint.open(in.text(kMaxText));
      const int here = layout->node_of(rank);
      const int there = layout->node_of(other);
      if (there == here || layout->are_neighbours(rank, other)) {
        map_buffers(endpoint, other, endpoint.open(their_arena), poll);
      } else {
        peers[index].flags_loan.reset();
      }
      // Messages pass only between a rank and its gateways, so no other pair of ranks needs a connection for them.
      if (there != here && (layout->gateway(rank, there) == other || layout->gateway(other, here) == rank))
        by_nic[index] = connect_relay(endpoint, other, poll) ? 1 : 0;
    }
    return by_nic;
  });
  if (!has_relay) return;
  channels->receives_by_nic = std::ranges::any_of(
      sends_by_nic, [&](const std::string& theirs) { return theirs.at(static_cast<std::size_t>(rank)) != 0; });
}

void Membership::map_buffers(Endpoint& endpoint, int rank, const Remote& their_arena, const Poll& poll) {
  PeerMemory& peer = peers[static_cast<std::size_t>(rank)];
  const Place place = arena->place();
  // A neighbour on a GPU has all of its messages in its arena, so it may be on another host.
  const bool needs_relay = relay && !(place.on_gpu() && layout->are_neighbours(layout->shape().rank, rank));
  peer.arena_loan = map_memory(endpoint, their_arena, place, poll);
  if (needs_relay) peer.relay_loan = map_memory(endpoint, *peer.relay, place, poll);
  if (!peer.flags_loan || !peer.arena_loan || (needs_relay && !peer.relay_loan)) {
    throw Error(Fault::failed,
                fmt::format("the buffers of rank {} can't be mapped: {}", rank, peer_of(*peer.mailbox).explain()));
  }
}

bool Membership::connect_relay(Endpoint& endpoint, int rank, const Poll& poll) {
  PeerMemory& peer = peers[static_cast<std::size_t>(rank)];
  // A small read finds the route and connects. The first step, or the first after a NIC has failed, then need not.
  // A relay uses only its ready flags, so the other words are free for this.
  const std::uint64_t unused = offsetof(Flags, done_reading);
  await_transfer(endpoint.read(peer.relay->slice(unused, unused + 8), relay->slice(unused + 8, unused + 16)), poll);
  find_route_for_atomics(endpoint, *peer.relay, offsetof(Flags, peer_failure), poll);
  // Only `poll` may run signal handlers, since it keeps an interruption from being reported as this rank's error.
  const InterruptScope uninterrupted(nullptr);
  peer.target = channels->connect(*peer.relay);
  return channels->is_by_nic(*peer.target);
}

char* Membership::address_in(int rank, const std::optional<Region>& own,
                             std::optional<Loan> PeerMemory::* theirs) const {
  if (rank == layout->shape().rank) return static_cast<char*>(own->memory().data);
  return static_cast<char*>((peer(rank).*theirs)->data());
}

PeerView Membership::view_of(int rank) const {
  const BufferLayout& offsets = *layout;
  const int self = offsets.shape().rank;
  const int here = offsets.node_of(self);
  const int there = offsets.node_of(rank);
  const auto relay_of = [&](int owner) { return address_in(owner, relay, &PeerMemory::relay_loan); };
  const auto flag_in = [&](char* bytes) { return &reinterpret_cast<Flags*>(bytes)->ready[0][rank]; };
  const bool is_neighbour = offsets.are_neighbours(self, rank);
  PeerView view{.node = there,
                .sum_sender = there == here ? self : offsets.gateway(self, there),
                .gateway = there == here || is_neighbour ? rank : offsets.gateway(rank, here)};

  // The stages skip a masked rank, but they do work out addresses in its buffers. Those of this rank stand in.
  if (there == here && is_absent(rank)) {
    view = view_of(self);
    view.flags = nullptr;
    return view;
  }
  if (there == here || is_neighbour) {
    view.flags = reinterpret_cast<Flags*>(address_in(rank, flags, &PeerMemory::flags_loan));
    view.arena = address_in(rank, arena, &PeerMemory::arena_loan);
    view.message_flag = flag_in(address_in(self, flags, &PeerMemory::flags_loan));
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      view.buffers[buffer] = view.arena + offsets.buffer_at(rank, buffer);
      // On the host, the copy of the tokens in the relay serves this node as well as the others.
      view.messages[buffer] = relay && !arena->place().on_gpu() ? relay_of(rank) + offsets.outgoing_tokens_at(buffer)
                                                                : view.buffers[buffer];
      if (relay && rank == self)
        view.incoming_sums[buffer] = view.outgoing_sums[buffer] = view.arena + offsets.own_sums_at(self, buffer);
      if (!is_neighbour) continue;
      view.outgoing_sums[buffer] = address_in(self, arena, nullptr) + offsets.neighbour_sums_at(self, rank, buffer);
      view.incoming_sums[buffer] = view.arena + offsets.neighbour_sums_at(rank, self, buffer);
    }
    // A rank that is alone on its node raises no flag for its sums. Its proxy does, and so the flag is in the relay.
    if (is_neighbour) view.incoming_sums_flag = flag_in(relay_of(self));
    return view;
  }

  const int gateway = view.gateway;
  view.message_flag = flag_in(relay_of(gateway));
  if (view.sum_sender == rank) view.incoming_sums_flag = flag_in(relay_of(self));
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    view.messages[buffer] = relay_of(gateway) + offsets.incoming_tokens_at(rank, here, buffer);
    if (gateway == self) view.outgoing_sums[buffer] = relay_of(self) + offsets.outgoing_sums_at(rank, here, buffer);
    if (view.sum_sender == rank)
      view.incoming_sums[buffer] = relay_of(self) + offsets.incoming_sums_at(self, there, buffer);
  }
  return view;
}

std::unique_ptr<RankState> Membership::initial_state() const {
  auto state = std::make_unique<RankState>();
  state->mailbox = &own_mailbox();
  for (int rank = 0; rank < std::ssize(peers); ++rank) {
    state->peers[rank] = view_of(rank);
    if (is_absent(rank)) state->masks[rank] = MaskState::applied;
  }
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    state->internode_messages[buffer] =
        relay ? static_cast<char*>(relay->memory().data) + layout->outgoing_tokens_at(buffer)
              : state->peers[layout->shape().rank].messages[buffer];
  }
  return state;
}

std::int64_t Membership::buffer_bytes() const {
  return static_cast<std::int64_t>(flags->nbytes() + mailbox->nbytes() + arena->nbytes() +
                                   (relay ? relay->nbytes() : 0));
}

}  // namespace crossdock::ep
