#include "engine/owner/served_state.h"

#include "crossdock/limits.h"
#include "engine/endpoint/engine.h"
#include "engine/memory/key_ranges.h"
#include "engine/os/blocking_task.h"
#include "engine/stream/server_connection.h"

namespace crossdock {
namespace {

// Abandoned calls leave their caller's window, and may still be pending here.
constexpr std::size_t kMaxPending = 4 * (kOrderedWindow + kUnorderedWindow);

std::string success(std::uint64_t number, std::string_view body) {
  return Writer().put(number).put(Fault{}).raw(body).take();
}

std::string failure(std::uint64_t number, const std::exception& error) {
  Writer out;
  write_error(out.put(number), as_error(error));
  return out.take();
}

std::string word(std::uint64_t value) { return Writer().put(value).take(); }

AccessGuard::Ref enter(const std::shared_ptr<Export>& exported) {
  AccessGuard::Ref pass = AccessGuard::enter({exported, &exported->guard});
  if (!pass) throw revoked_ticket();
  return pass;
}

}  // namespace

Service::Service(Core& core)
    : core_(core), poller_(std::make_shared<os::FunctionTask>(core.loop, [this] { return poll(); })) {}

void Service::on_call(const std::shared_ptr<Session>& session, Reader& in) {
  PeerState& peer = *session->peer();
  const auto number = in.get<std::uint64_t>();
  const auto floor = in.get<std::uint64_t>();
  const auto kind = in.get<CallKind>();
  if (peer.pending_calls >= kMaxPending) throw Malformed("too many calls at once");
  if (is_ordered(kind) && !is_new(session, number, floor)) return;

  Pending call{session, number, is_ordered(kind)};
  try {
    call.attempt = begin(session, kind, number, in);
  } catch (const std::exception& error) {
    call.attempt = [refusal = as_error(error)]() -> std::optional<std::string> { throw refusal; };
  }
  if (!call.attempt) return;
  ++peer.pending_calls;
  if (try_to_answer(call)) return;
  pending_.push_back(std::move(call));
  last_pending_ = Clock::now();
  poller_->wake();
}

bool Service::is_new(const std::shared_ptr<Session>& session, std::uint64_t number, std::uint64_t floor) {
  PeerState& peer = *session->peer();
  for (auto at = peer.served.begin(); at != peer.served.end() && at->first < floor;) {
    at = at->second.answer ? peer.served.erase(at) : std::next(at);
  }
  if (number > peer.highest_served) {
    if (peer.served.size() > kMaxPending) throw Malformed("it runs too far ahead of our answers");
    peer.highest_served = number;
    peer.served[number].session = session;
    return true;
  }
  // Seen before, or abandoned by the caller and overtaken.
  if (const auto seen = peer.served.find(number); seen != peer.served.end()) {
    seen->second.session = session;
    if (seen->second.answer) session->send(FrameKind::answer, *seen->second.answer);
  }
  return false;
}

bool Service::try_to_answer(Pending& call) {
  PeerState& peer = *call.session->peer();
  std::string answer;
  try {
    // Nobody is left to read an unordered answer once its session has closed: the call is made again.
    const std::optional<std::string> body = call.ordered || !call.session->closed() ? call.attempt() : "";
    if (!body) return false;
    answer = success(call.number, *body);
  } catch (const std::exception& error) {
    answer = failure(call.number, error);
  }
  --peer.pending_calls;
  std::shared_ptr<Session> session = call.session;
  if (call.ordered) {
    PeerState::Served& served = peer.served[call.number];
    served.answer = answer;
    session = served.session.lock();
  }
  if (session) session->send(FrameKind::answer, answer);
  return true;
}

os::Next Service::poll() {
  const std::scoped_lock lock(core_.mutex);
  std::erase_if(pending_, try_to_answer);
  return pending_.empty() ? os::Next{} : os::Next::poll(last_pending_, 50us);
}

std::shared_ptr<GpuCall> Service::start_gpu_call(GpuCall::Poll poll) {
  auto call = std::make_shared<GpuCall>(core_.workers, std::move(poll), [this] {
    const std::scoped_lock lock(core_.mutex);
    std::erase_if(pending_, try_to_answer);
  });
  call->wake();
  return call;
}

Service::Attempt Service::begin(const std::shared_ptr<Session>& session, CallKind kind, std::uint64_t number,
                                Reader& in) {
  switch (kind) {
    case CallKind::open:
      return open(session, in);
    case CallKind::describe:
      describe(session, number, in);
      return nullptr;
    case CallKind::drain:
      return drain(*session->peer(), in);
    case CallKind::rail:
      rail(session, number, in);
      return nullptr;
    case CallKind::atomic:
      return atomic(in);
    case CallKind::note:
      core_.inbox.deliver(session->peer(), in.rest());
      return [] { return ""; };
    case CallKind::fence:
      return fence(*session->peer(), number, in);
  }
  throw Malformed("an unknown kind of call");
}

Service::Attempt Service::open(const std::shared_ptr<Session>& session, Reader& in) {
  const auto credential = in.get<Credential>();
  const std::uint32_t claim_slot = in.count(limits::kTickets - 1);
  in.finish();
  return [this, session, credential, claim_slot]() -> std::optional<std::string> {
    const std::shared_ptr<Export> exported = core_.exports.admit(credential);
    if (exported->unfinished && !exported->awaiting) {
      exported->awaiting = start_gpu_call([exported, works = exported->unfinished] {
        if (exported->guard.closed()) throw revoked_ticket();
        return all_done(*works) ? std::optional<std::uint64_t>(0) : std::nullopt;
      });
    }
    if (exported->unfinished && !exported->awaiting->result()) return {};
    exported->unfinished.reset();
    return core_.exports.grant(*exported, session, claim_slot).encode();
  };
}

void Service::describe(const std::shared_ptr<Session>& session, std::uint64_t number, Reader& in) {
  const std::shared_ptr<Export> exported = core_.exports.admit(in.get<Credential>());
  const auto index = in.get<std::uint32_t>();
  const auto position = in.get<std::uint64_t>();
  Backend* backend = core_.backend_named(in.text(limits::kNameBytes));
  in.finish();
  if (index >= exported->regions.size() || !backend) throw Malformed("no such buffer or transport");
  const PeerInfo& peer = session->acquaintance();
  RegionState& region = *exported->regions[index];
  const std::shared_ptr<const Buffer> buffer =
      backend->nics() ? buffer_for_peer(region, exported->access, peer) : region.hold->registration.buffer();
  if (backend->nics() ? !core_.exports.lends_by_rails(peer) : !peer.local && !backend->lends_afar(*buffer, peer)) {
    throw Error(Fault::no_route, "the owner doesn't lend that memory in this way");
  }
  session->peer()->maps_afar |= !peer.local && !backend->nics();
  answer_from(core_.blocking_pool, session, number, [session, exported, buffer, backend, position] {
    const AccessGuard::Ref pass = enter(exported);
    return backend->offer(*buffer, {session->acquaintance(), position, allows(exported->access, Access::write)});
  });
}

void Service::rail(const std::shared_ptr<Session>& session, std::uint64_t number, Reader& in) {
  const RailRequest request = RailRequest::read(in);
  in.finish();
  Backend* backend = core_.backend_named(request.transport);
  if (!backend || !backend->nics()) throw Malformed("no such transport");
  core_.connections.require_room();
  answer_from(core_.connect_pool, session, number, [this, session, request, nics = backend->nics()] {
    std::unique_ptr<QueuePairs> queues = answer_rail(*nics, request);
    MemoryHandle card{queues->card()};
    const std::scoped_lock lock(core_.mutex);
    PeerState& peer = *session->peer();
    if (session->closed() || request.epoch <= peer.fenced_epoch) throw Error(Fault::failed, "the rail came too late");
    peer.rails.add(core_, request, std::move(queues));
    return card;
  });
}

void Service::answer_from(os::Executor& executor, const std::shared_ptr<Session>& session, std::uint64_t number,
                          std::function<MemoryHandle()> work) {
  ++session->peer()->pending_calls;
  os::BlockingTask::start(executor, [this, session, number, work = std::move(work)] {
    MemoryHandle offer;
    try {
      offer = work();
      offer.bytes = success(number, offer.bytes);
    } catch (const std::exception& error) {
      offer = {failure(number, error)};
    }
    const std::scoped_lock lock(core_.mutex);
    --session->peer()->pending_calls;
    session->send(FrameKind::answer, offer.bytes, std::move(offer.descriptors));
  });
}

Service::Attempt Service::drain(PeerState& peer, Reader& in) {
  const auto ticket = in.get<TicketId>();
  const Error why = in.flag() ? owner_gone() : revoked_ticket();
  in.finish();
  return [drained = core_.router.drain(peer, ticket, why)] {
    return drained() ? std::optional<std::string>("") : std::nullopt;
  };
}

Service::Attempt Service::atomic(Reader& in) {
  const auto credential = in.get<Credential>();
  const auto offset = in.get<std::uint64_t>();
  const auto operation = in.get<Atomic>();
  const bool is_signal = in.flag();
  in.finish();
  if (operation.kind > Atomic::Kind::compare_swap) throw Malformed("an unknown atomic");
  const std::shared_ptr<Export> exported =
      core_.exports.admit(credential, is_signal ? Access::write : Access::read_write);
  if (exported->unfinished) throw Error(Fault::access_denied, "the ticket has not been opened");
  const auto [address, tag] = locate_word(exported->layout, offset);
  const Place place = exported->places[tag];
  // A signal's ticket need not allow reading, so it learns nothing.
  const auto answer = [is_signal](std::uint64_t old) { return word(is_signal ? 0 : old); };
  if (!place.on_gpu()) {
    return [old = answer(apply_on_host(operation, address))] { return old; };
  }

  struct Launch {
    AccessGuard::Ref pass;
    std::unique_ptr<GpuWork> work;
  };
  const auto call = start_gpu_call([=, at = address, launch = std::make_shared<Launch>(enter(exported))] {
    if (!launch->work) launch->work = gpu().apply(place.device, operation, at);
    return launch->work && launch->work->done() ? std::optional(launch->work->value()) : std::nullopt;
  });
  return [call, answer] {
    const std::optional<std::uint64_t> old = call->result();
    return old ? std::optional(answer(*old)) : std::nullopt;
  };
}

Service::Attempt Service::fence(PeerState& peer, std::uint64_t number, Reader& in) {
  const auto epoch = in.get<std::uint64_t>();
  in.finish();
  peer.fenced_epoch = std::max(peer.fenced_epoch, epoch);
  const auto is_stale = [epoch](const auto& connection) { return connection->epoch() <= epoch; };
  for (const auto& connection : peer.connections) {
    if (is_stale(connection)) connection->stop();
  }
  peer.rails.close(core_, epoch);
  return [&peer, number, is_stale]() -> std::optional<std::string> {
    const bool earlier_call_pending = std::any_of(peer.served.begin(), peer.served.find(number),
                                                  [](const auto& call) { return !call.second.answer; });
    if (earlier_call_pending || peer.rails.closing() || std::ranges::any_of(peer.connections, is_stale)) return {};
    return "";
  };
}

void Service::buffer_dropped(BufferId buffer) {
  for (const auto& peer : core_.connections.peers()) {
    if (peer->named.erase(buffer) > 0 && peer->session) {
      peer->session->send(FrameKind::forget, Writer().put(buffer).bytes());
    }
  }
}

}  // namespace crossdock
