// The methods of Endpoint that post transfers. Each checks its arguments, and hands the transfer to its peer's
// SendState.

#include <algorithm>

#include "crossdock/endpoint.h"
#include "crossdock/limits.h"
#include "engine/endpoint/endpoint_parts.h"
#include "engine/initiator/prerequisite.h"
#include "engine/memory/signal.h"

namespace crossdock {
namespace {

using Kind = PeerTransfer::Kind;

constexpr std::uint64_t kWordBytes = sizeof(std::uint64_t);
// Closing a region waits for a thread that is waiting for a signal there, so that thread waits in turns this short.
constexpr Duration kSignalTurn = 20ms;

template <class Source>
const Pattern& whole_word(const BasicSpan<Source>& span) {
  if (span.nbytes() != kWordBytes || span.layout().runs() != 1) {
    throw std::invalid_argument(fmt::format("a word is 8 adjacent bytes, and this span has {} in {} pieces",
                                            group_digits(span.nbytes()), group_digits(span.layout().runs())));
  }
  return span.layout().patterns().front();
}

void require_aligned(std::uint64_t address) {
  if (address % kWordBytes != 0) throw std::invalid_argument("the word's address is not aligned to 8 bytes");
}

PeerTransfer::AtomicOp atomic_on(const RemoteSpan& span, const Atomic& atomic) {
  const Pattern& word = whole_word(span);
  const std::shared_ptr<RemoteState>& remote = span.sources()[word.tag];
  const Ticket::Part& part = *(std::ranges::upper_bound(remote->ticket.parts, word.base, {}, &Ticket::Part::start) - 1);
  if (part.phase != Ticket::Part::kScattered) require_aligned(part.phase + word.base - part.start);
  return {remote, word.base, atomic};
}

std::string checked_notification(std::string payload) {
  if (payload.size() > limits::kNotificationBytes) {
    throw std::invalid_argument(
        fmt::format("a notification may have at most {} bytes, and this has {}; write large data instead",
                    group_digits(limits::kNotificationBytes), group_digits(payload.size())));
  }
  return payload;
}

SendState& send_state_of(EndpointParts& parts, PeerState& peer) {
  parts.local().require_open();
  if (&peer.context() != &parts.local().context()) throw std::invalid_argument("the peer is another endpoint's");
  return PeerParts::of(peer).send();
}

Transfer post_data(EndpointParts& parts, Action action, const Span& local, const RemoteSpan& remote,
                   TransferOptions&& options) {
  const bool writes = action == Action::write;
  if (local.nbytes() != remote.nbytes()) {
    throw std::invalid_argument(
        fmt::format("the source has {} bytes and the target has {}; their lengths must be equal",
                    group_digits(writes ? local.nbytes() : remote.nbytes()),
                    group_digits(writes ? remote.nbytes() : local.nbytes())));
  }
  const std::shared_ptr<PeerState>& peer = first_remote(remote).peer;
  SendState& send = send_state_of(parts, *peer);
  GpuWorks before = work_before(options.after, local);
  if (before.empty() && !options.signal && !options.notify) {
    if (auto ended = send.inline_copier().try_copy(action, local, remote)) return Transfer(std::move(ended), true);
  }

  auto transfer = std::make_shared<PeerTransfer>(peer, send, writes ? Kind::write : Kind::read, local.nbytes());
  PeerTransfer::Request& request = transfer->request;
  request.local = local.layout();
  request.remote = remote.layout();
  request.regions = local.sources();
  request.remotes = remote.sources();
  if (options.signal) request.atomic = atomic_on(*options.signal, {.operand = 1});
  if (options.notify) request.notification = checked_notification(std::move(*options.notify));
  send.start(transfer, std::move(before));
  return Transfer(std::move(transfer), true);
}

Transfer post_atomic(EndpointParts& parts, Kind kind, const RemoteSpan& word, const Atomic& atomic) {
  PeerTransfer::AtomicOp operation = atomic_on(word, atomic);
  SendState& send = send_state_of(parts, *operation.remote->peer);
  auto transfer = std::make_shared<PeerTransfer>(operation.remote->peer, send, kind, kWordBytes);
  transfer->request.atomic = std::move(operation);
  send.start(transfer);
  return Transfer(std::move(transfer), true);
}

Transfer post_notification(EndpointParts& parts, const Peer& peer, std::string payload, std::span<const Transfer> after,
                           bool persistent) {
  SendState& send = send_state_of(parts, *peer.state());
  const auto transfer = std::make_shared<PeerTransfer>(peer.state(), send, Kind::notify, 0);
  transfer->reserved = is_reserved(payload);
  transfer->persistent = persistent;
  transfer->request.notification = checked_notification(std::move(payload));
  transfer->holds = after.size();
  for (const Transfer& earlier : after) {
    earlier.done();  // This throws for a parent process's transfer.
    transfer->request.prerequisites.emplace_back(earlier.state(),
                                                 std::make_shared<Prerequisite>(earlier.state(), transfer));
  }
  // A copy, because another thread may end the transfer as soon as it has started.
  const auto prerequisites = transfer->request.prerequisites;
  send.start(transfer);
  for (const auto& [earlier, watcher] : prerequisites) earlier->watch(watcher);
  return Transfer(transfer, true);
}

}  // namespace

Transfer Endpoint::write(const Span& source, const RemoteSpan& target, TransferOptions options) {
  return post_data(*parts_, Action::write, source, target, std::move(options));
}

Transfer Endpoint::read(const RemoteSpan& source, const Span& target, TransferOptions options) {
  return post_data(*parts_, Action::read, target, source, std::move(options));
}

Transfer Endpoint::fetch_add(const RemoteSpan& word, std::uint64_t value) {
  return post_atomic(*parts_, Kind::fetch_add, word, {Atomic::Kind::add, value});
}

Transfer Endpoint::compare_swap(const RemoteSpan& word, std::uint64_t expected, std::uint64_t desired) {
  return post_atomic(*parts_, Kind::compare_swap, word, {Atomic::Kind::compare_swap, desired, expected});
}

Transfer Endpoint::notify(const Peer& peer, std::string payload, std::span<const Transfer> after) {
  return post_notification(*parts_, peer, std::move(payload), after, false);
}

Transfer Endpoint::notify_until_delivered(const Peer& peer, std::string payload) {
  return post_notification(*parts_, peer, std::move(payload), {}, true);
}

std::uint64_t Endpoint::wait_signal(const Span& word, std::uint64_t value, Duration timeout) {
  const Pattern& run = whole_word(word);
  require_aligned(run.base);
  const std::shared_ptr<RegionState>& region = word.sources()[run.tag];
  for (const Instant deadline = deadline_after(timeout);;) {
    parts_->local().require_open();
    parts_->regions().check(word.sources(), false);
    const AccessGuard::Ref access = RegionState::enter(region);
    const std::uint64_t seen =
        wait_for_word(run.base, region->place, value, std::min(deadline, deadline_after(kSignalTurn)));
    if (seen >= value || Clock::now() >= deadline) return seen;
  }
}

}  // namespace crossdock
