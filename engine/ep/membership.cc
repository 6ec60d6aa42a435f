#include "engine/ep/membership.h"

#include <algorithm>
#include <numeric>

#include "crossdock/interrupt.h"
#include "engine/device/gpu.h"
#include "engine/ep/agreement.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock::ep {
namespace {

constexpr std::size_t kMaxText = 1 << 16;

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

// Ranks that can't reach each other's GPUs still relay through the host, so it is no error if there is no route.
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

/// How the channel would reach the memory, or an empty string if it can't.
std::string path_to(Endpoint& endpoint, Channel& channel, const Remote& remote, const Poll& poll) try {
  await_transfer(endpoint.read(remote.slice(0, 0), {}), poll);
  const InterruptScope uninterrupted(nullptr);
  return channel.path(channel.add_target(remote));
} catch (const Error& error) {
  if (error.fault() != Fault::no_route) throw;
  return {};
}

}  // namespace

Membership::Membership(std::optional<Endpoint>& endpoint, const GroupOptions& options, const AllGather& all_gather,
                       const Poll& poll, std::optional<Survivors> survivors)
    : survivors_(std::move(survivors)) {
  const std::vector<std::string> introductions = exchange(all_gather, options.rank, [&] {
    if (!endpoint) endpoint.emplace(options.endpoint);
    return introduce(*endpoint, options);
  });
  std::vector<std::string> flags_tickets;
  Topology topology = find_nodes(*endpoint, options, introductions, flags_tickets, all_gather, poll);
  const bool host_relay =
      options.relay == "host" || (options.place.on_gpu() && topology.node_count() > 1 &&
                                  !can_relay_on_gpus(*endpoint, topology, options, flags_tickets, all_gather, poll));
  layout.emplace(options, std::move(topology), host_relay, endpoint->timeout());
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

Topology Membership::find_nodes(Endpoint& endpoint, const GroupOptions& options,
                                const std::vector<std::string>& introductions, std::vector<std::string>& flags_tickets,
                                const AllGather& all_gather, const Poll& poll) {
  const std::string uuid = gpu_uuid(options.place);
  peers.resize(introductions.size());
  flags_tickets.resize(introductions.size());
  const std::vector<std::string> can_map = exchange(all_gather, options.rank, [&] {
    std::string mappable(peers.size(), '\0');
    for (int rank = 0; rank < std::ssize(peers); ++rank) {
      if (is_absent(rank)) continue;
      const auto index = static_cast<std::size_t>(rank);
      PeerMemory& peer = peers[index];
      Reader in(introductions[index]);
      ranks_on_this_gpu += in.text(kMaxText) == uuid ? 1 : 0;
      const bool may_map = in.text(kMaxText) == options.node && rank != options.rank;
      flags_tickets[index] = in.text(kMaxText);
      peer.mailbox = endpoint.open(in.text(kMaxText));
      if (may_map) peer.flags_loan = map_if_routed(endpoint, endpoint.open(flags_tickets[index]), options.place, poll);
      mappable[index] = peer.flags_loan ? 1 : 0;
    }
    return mappable;
  });

  std::vector<int> domains = group_into_nodes(can_map);
  std::vector<int> nodes = domains;
  if (std::ranges::max(survivors_ ? survivors_->nodes : domains) == 0) {
    domains = nodes = std::vector<int>(peers.size());
  } else if (options.mask_failures) {
    // Masking a gateway would lose other ranks' tokens too, so each rank becomes a node of its own. Ranks that map each
    // other's arenas stay near, and their rows still don't pass through the relays.
    std::iota(nodes.begin(), nodes.end(), 0);
  }
  return {std::move(nodes), std::move(domains)};
}

// The flags stand in for the relays, whose size depends on the answer.
//
// The driver's copies are used only on request. A CUDA call of the caller's, even a copy to the host, can hold up those
// of the proxy until the device is idle, and the device is waiting for the proxies.
bool Membership::can_relay_on_gpus(Endpoint& endpoint, const Topology& topology, const GroupOptions& options,
                                   const std::vector<std::string>& flags_tickets, const AllGather& all_gather,
                                   const Poll& poll) {
  const int rank = options.rank;
  const std::vector<std::string> answers = exchange(all_gather, rank, [&] {
    Channel probe = endpoint.channel({.place = flags->place(), .depth = 1, .max_blocks = 1});
    probe.add_source(*flags);
    for (int other = 0; other < topology.ranks(); ++other) {
      if (!topology.are_linked(rank, other) || is_absent(other)) continue;
      const Remote theirs = endpoint.open(flags_tickets[static_cast<std::size_t>(other)]);
      const std::string path = path_to(endpoint, probe, theirs, poll);
      if (path == "nic" || (path == "gpu" && options.relay)) continue;
      if (!options.relay) return "no";
      throw std::invalid_argument(
          fmt::format("relay='gpu' needs a direct path to the GPU of rank {}: {}", other, peer_of(theirs).explain()));
    }
    return "yes";
  });
  return std::ranges::find(answers, "no") == answers.end();
}

void Membership::share_buffers(Endpoint& endpoint, const GroupOptions& options, const AllGather& all_gather,
                               const Poll& poll) {
  const int rank = options.rank;
  const Topology& topology = layout->topology();
  const bool has_relay = topology.node_count() > 1;
  const std::vector<std::string> all_tickets = exchange(all_gather, rank, [&] {
    const std::int64_t pool_at = layout->pool_at(rank);
    arena = endpoint.allocate(static_cast<std::uint64_t>(pool_at + layout->pool_bytes()), options.place);
    Memory memory = arena->memory();
    memory.data = static_cast<char*>(memory.data) + pool_at;
    memory.nbytes = static_cast<std::uint64_t>(layout->pool_bytes());
    pool = std::make_shared<Pool>(std::move(memory));
    if (has_relay) {
      relay = endpoint.allocate(static_cast<std::uint64_t>(layout->relay_bytes(rank)),
                                layout->shape().host_relay ? host_side_of(options.place) : options.place);
      channels = std::make_unique<RelayChannels>(endpoint, *relay, *mailbox);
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
      const std::string_view their_relay = in.text(kMaxText);
      find_route_for_atomics(endpoint, *peers[index].mailbox, offsetof(ProxyMailbox, peer_failure), poll);
      if (topology.are_far(rank, other)) {
        peers[index].flags_loan.reset();
      } else {
        map_buffers(endpoint, other, their_arena, their_relay, poll);
      }
      if (topology.are_linked(rank, other)) by_nic[index] = connect_relay(endpoint, other, their_relay, poll) ? 1 : 0;
    }
    return by_nic;
  });
  if (!has_relay) return;
  channels->receives_by_nic = std::ranges::any_of(
      sends_by_nic, [&](const std::string& theirs) { return theirs.at(static_cast<std::size_t>(rank)) != 0; });
}

void Membership::map_buffers(Endpoint& endpoint, int rank, std::string_view their_arena, std::string_view their_relay,
                             const Poll& poll) {
  PeerMemory& peer = peers[static_cast<std::size_t>(rank)];
  const Place place = arena->place();
  const bool needs_relay = layout->shape().is_gateway && !layout->shape().host_relay;
  peer.arena_loan = map_memory(endpoint, endpoint.open(their_arena), place, poll);
  if (needs_relay) peer.relay_loan = map_memory(endpoint, endpoint.open(their_relay), place, poll);
  if (!peer.flags_loan || !peer.arena_loan || (needs_relay && !peer.relay_loan)) {
    throw Error(Fault::failed,
                fmt::format("the buffers of rank {} can't be mapped: {}", rank, peer_of(*peer.mailbox).explain()));
  }
}

bool Membership::connect_relay(Endpoint& endpoint, int rank, std::string_view their_relay, const Poll& poll) {
  PeerMemory& peer = peers[static_cast<std::size_t>(rank)];
  peer.relay = endpoint.open(their_relay);
  // A small read finds the route and connects. The first step, or the first after a NIC has failed, then need not.
  await_transfer(endpoint.read(peer.relay->slice(0, 8), relay->slice(8, 16)), poll);
  // Only `poll` may run signal handlers, since it keeps an interruption from being reported as this rank's error.
  const InterruptScope uninterrupted(nullptr);
  peer.target = channels->connect(*peer.relay, *peer.mailbox);
  return channels->is_by_nic(*peer.target);
}

char* Membership::address_in(int rank, const std::optional<Region>& own,
                             std::optional<Loan> PeerMemory::* theirs) const {
  if (rank == layout->shape().rank) return static_cast<char*>(own->memory().data);
  return static_cast<char*>((peer(rank).*theirs)->data());
}

PeerView Membership::view_of(int rank) const {
  const Shape& shape = layout->shape();
  const Topology& topology = layout->topology();
  const int self = shape.rank;
  const int here = topology.node_of(self);
  const bool is_far = topology.are_far(self, rank);
  // The stages skip a masked rank, but they do work out addresses in its buffers. Those of this rank stand in.
  if (!is_far && is_absent(rank)) {
    PeerView view = view_of(self);
    view.flags = nullptr;
    return view;
  }

  const auto flags_of = [&](int owner) {
    return reinterpret_cast<Flags*>(address_in(owner, flags, &PeerMemory::flags_loan));
  };
  const auto arena_of = [&](int owner) { return address_in(owner, arena, &PeerMemory::arena_loan); };
  PeerView view{
      .is_far = is_far,
      .node = topology.node_of(rank),
      .gateway = is_far ? topology.gateway(rank, here) : rank,
      .far_gateway = topology.gateway(self, topology.node_of(rank)),
      .staging_index = shape.is_gateway ? rank : topology.mapped_ranks(self, rank),
      .tokens_flag = is_far && !shape.is_gateway ? &own_mailbox().arrived[rank] : &flags_of(self)->ready[rank]};
  if (!is_far) {
    view.flags = flags_of(rank);
    view.arena = arena_of(rank);
    view.tokens = {view.arena, layout->staging_bytes(rank)};
    return view;
  }
  const int inbox = topology.served_sources(view.gateway, rank);
  view.tokens = {shape.is_gateway && shape.host_relay
                     ? arena_of(view.gateway) + layout->inbox_copy_at(view.gateway, inbox)
                     : address_in(view.gateway, relay, &PeerMemory::relay_loan) + layout->inbox_at(inbox),
                 layout->box_bytes()};
  return view;
}

FarView Membership::far_view_of(int rank) const {
  const Topology& topology = layout->topology();
  const int self = layout->shape().rank;
  const int node = topology.far_nodes(self, topology.node_of(rank));
  const int source = topology.served_sources(self, rank);
  const int our_gateway = topology.gateway(self, topology.node_of(rank));
  return {.tokens_out = {layout->outbox_at(self, node), layout->inbox_at(topology.served_sources(our_gateway, self))},
          .sums_in_at = layout->inbox_at(node),
          .tokens_in_at = layout->inbox_at(source),
          .sums_out = {layout->outbox_at(self, source),
                       layout->inbox_at(topology.far_nodes(rank, topology.node_of(self)))}};
}

void Membership::describe_channel(device::protocol::State& channel) const {
  channel.source = static_cast<const char*>(relay->memory().data);
  channel.source_bytes = relay->nbytes();
  channel.timeout = layout->shape().timeout_ns;
  channel.host = &own_mailbox().channel;
  channel.queue = command_queue();
  for (const PeerMemory& peer : peers) {
    channel.peers[channel.peer_count++] = {.nbytes = peer.relay ? peer.relay->nbytes() : 0,
                                           .signal_count = std::extent_v<ChunkFlags>};
  }
}

std::unique_ptr<RankState> Membership::initial_state() const {
  auto state = std::make_unique<RankState>();
  state->mailbox = &own_mailbox();
  if (relay) {
    state->relay = {static_cast<char*>(relay->memory().data), layout->box_bytes()};
    describe_channel(state->channel);
  }
  for (int rank = 0; rank < std::ssize(peers); ++rank) {
    state->peers[rank] = view_of(rank);
    if (state->peers[rank].is_far) state->far[rank] = far_view_of(rank);
    if (Flags* theirs = state->peers[rank].flags) state->node_flags[state->node_size++] = theirs;
    if (is_absent(rank)) state->masks[rank] = MaskState::applied;
  }
  return state;
}

}  // namespace crossdock::ep
