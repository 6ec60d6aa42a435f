#include "engine/owner/served_state.h"

#include <algorithm>

#include "engine/os/blocking_task.h"
#include "engine/owner/gpu_call.h"

namespace crossdock {
namespace {

AccessGuard::Ref enter_ticket(const LocalEndpoint& endpoint, const std::shared_ptr<Export>& exported) {
  AccessGuard::Ref access = AccessGuard::enter({exported, &exported->guard});
  if (!access) throw endpoint.ticket_refusal();
  return access;
}

}  // namespace

void ServedState::on_call(const IncomingCall& call, Reader& in) {
  switch (call.kind) {
    case CallKind::open:
      return open(call, OpenCall::read(in));
    case CallKind::export_memory:
      return export_memory(call, ExportMemoryCall::read(in));
    case CallKind::rail:
      return connect_rail(call, RailCall::read(in));
    case CallKind::atomic:
      return apply_atomic(call, AtomicCall::read(in));
    case CallKind::notify:
      deliver(in.rest());
      return pairing_.server().reply(call);
    case CallKind::fence:
      return fence(call, in);
    default:
      throw Malformed("an unknown kind of call");
  }
}

void ServedState::deliver(std::string_view payload) {
  context_.notifications.deliver(Peer(peer().shared_from_this()), quota_, payload);
}

void ServedState::open(const IncomingCall& call, const OpenCall& arguments) {
  pairing_.server().reply_when(call, [this, session = call.session, arguments]() -> std::optional<std::string> {
    const std::optional<Grant> grant = context_.exports.grant(arguments, {pairing_, session, access_, known_buffers_});
    return grant ? std::optional(grant->encode()) : std::nullopt;
  });
}

MemorySharing& ServedState::sharing_of(std::string_view transport) const {
  Backend* backend = pairing_.endpoint().backends().find(transport);
  if (!backend || !backend->sharing()) throw Malformed("no such transport");
  return *backend->sharing();
}

// The call's session keeps the peer, and so this object, alive.
std::function<void()> ServedState::replying_to(const IncomingCall& call, std::function<MemoryHandle()> work) {
  return [this, call, work = std::move(work)] {
    MemoryHandle result;
    try {
      result = work();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(peer().mutex());
      return pairing_.server().refuse(call, error);
    }
    const std::scoped_lock lock(peer().mutex());
    pairing_.server().reply(call, std::move(result.bytes), std::move(result.descriptors));
  };
}

void ServedState::export_memory(const IncomingCall& call, const ExportMemoryCall& arguments) {
  MemorySharing& sharing = sharing_of(arguments.transport);
  const PeerInfo& holder = call.session->info();
  const ExportTable::SharedBuffer shared = context_.exports.share(arguments, pairing_.their_proofs(), sharing, holder);
  access_.maps_remotely |= !holder.local && !sharing.shares_keys();
  const ExportRequest request{holder, arguments.position, shared.writable};
  os::BlockingTask::start(peer().context().blocking_pool, replying_to(call, [this, &sharing, shared, request] {
                            const AccessGuard::Ref access = enter_ticket(pairing_.endpoint(), shared.exported);
                            return sharing.export_memory(*shared.buffer, request);
                          }));
}

void ServedState::connect_rail(const IncomingCall& call, const RailCall& arguments) {
  if (arguments.queues == 0) {
    access_.rails.remove(arguments);
    return pairing_.server().reply(call);
  }
  MemorySharing& sharing = sharing_of(arguments.transport);
  context_.limit.require_room();
  const auto connect = [this, &sharing, session = call.session, arguments] {
    // This outlives the lock, because destroying a rail that is refused may block.
    std::unique_ptr<AcceptedRail> rail = sharing.accept_rail(arguments);
    MemoryHandle address{rail->address()};
    const std::scoped_lock lock(peer().mutex());
    if (session->closed() || arguments.epoch <= fenced_epoch_) throw Error(Fault::failed, "the rail came too late");
    access_.rails.add(arguments, rail);
    return address;
  };
  os::BlockingTask::start(peer().context().connect_pool, replying_to(call, connect));
}

void ServedState::apply_atomic(const IncomingCall& call, const AtomicCall& arguments) {
  const std::shared_ptr<Export> exported = context_.exports.admit(
      arguments.ticket, pairing_.their_proofs(), arguments.is_signal ? Access::write : Access::read_write);
  const auto [address, tag] = locate_word(exported->layout, arguments.offset);
  const Place place = exported->places[tag];
  // A signal's ticket need not allow reading, so its sender learns nothing.
  const auto result = [is_signal = arguments.is_signal](std::uint64_t old_word) {
    return Writer().put(is_signal ? 0 : old_word).take();
  };
  if (!place.on_gpu()) {
    const AccessGuard::Ref access = enter_ticket(pairing_.endpoint(), exported);
    return pairing_.server().reply(call, result(apply_on_host(arguments.atomic, address)));
  }

  /// Destroyed in reverse, so the kernel ends before the guard is left.
  struct Launch {
    AccessGuard::Ref access;
    std::unique_ptr<GpuWork> kernel;
  };
  auto poll = [place, atomic = arguments.atomic, at = address,
               launch = std::make_shared<Launch>(enter_ticket(pairing_.endpoint(), exported))] {
    if (!launch->kernel) launch->kernel = gpu().apply(place.device, atomic, at);
    return launch->kernel && launch->kernel->done() ? std::optional(launch->kernel->value()) : std::nullopt;
  };
  const auto finish = [this, call, result](std::uint64_t old_word, const std::optional<Error>& error) {
    const std::scoped_lock lock(peer().mutex());
    error ? pairing_.server().refuse(call, *error) : pairing_.server().reply(call, result(old_word));
  };
  std::make_shared<GpuCall>(peer().context().workers, std::move(poll), finish)->wake();
}

// The reply tells the holder that nothing it sent up to that epoch can still land.
void ServedState::fence(const IncomingCall& call, Reader& in) {
  const auto epoch = in.get<std::uint64_t>();
  in.finish();
  fenced_epoch_ = std::max(fenced_epoch_, epoch);
  const auto is_stale = [epoch](const auto& connection) { return connection->epoch() <= epoch; };
  for (const auto& connection : connections_) {
    if (is_stale(connection)) connection->stop();
  }
  access_.rails.close(epoch);
  pairing_.server().reply_when(call, [this, call, is_stale]() -> std::optional<std::string> {
    const bool may_land = pairing_.server().has_pending_before(call) || access_.rails.closing() ||
                          std::ranges::any_of(connections_, is_stale);
    return may_land ? std::nullopt : std::optional("");
  });
}

void ServedState::on_data_connection(const ConnectionHello& hello, FramedStream socket,
                                     std::span<const os::Fd> descriptors) {
  Backend* backend = pairing_.endpoint().backends().find(hello.transport);
  if (hello.epoch <= fenced_epoch_ || !backend || !backend->messaging()) return;
  std::unique_ptr<Stream> stream =
      backend->messaging()->accept(pairing_.info().value(), std::move(socket), descriptors);
  connections_.push_back(std::make_shared<ServerConnection>(peer(), static_cast<ServerHost&>(*this), hello,
                                                            pairing_.our_key(), std::move(stream),
                                                            backend->messaging()->budget()));
  context_.limit.add();
  connections_.back()->wake();
}

std::shared_ptr<ExportedMemory> ServedState::admit(const TicketProof& proof, TicketProver& scope, Access wanted) {
  return context_.exports.admit(proof, scope, wanted);
}

void ServedState::connection_ended(const ServerConnection& connection) {
  context_.limit.remove(std::erase_if(connections_, [&](const auto& other) { return other.get() == &connection; }));
}

void ServedState::on_buffer_dropped(BufferId buffer) {
  if (known_buffers_.erase(buffer) > 0 && pairing_.session()) {
    pairing_.session()->send(FrameKind::forget, Writer().put(buffer).bytes());
  }
}

void ServedState::on_peer_dead() {
  for (const auto& connection : connections_) connection->stop();
}

void ServedState::clear() {
  context_.limit.remove(connections_.size());
  connections_.clear();
}

}  // namespace crossdock
