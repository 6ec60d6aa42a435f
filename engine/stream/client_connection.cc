#include "engine/stream/client_connection.h"

#include "engine/stream/stream_link.h"

namespace crossdock {

ClientConnection::ClientConnection(StreamLink& link, LinkHost& host, StreamBackend& backend, bool express,
                                   Instant start)
    : Connection(host.peer(), express), link_(link), dial_(dialler(backend, host.status(), express)) {
  start_ = start;
}

void ClientConnection::work() {
  if (!attached()) dial_();
  const bool was_idle = unanswered_.empty();
  while (!unanswered_.empty() && (incoming_ || read_reply())) {
    if (incoming_ && !incoming_->receive(input())) break;
    if (incoming_) arrivals_.push_back({SliceStatus::done, std::move(*incoming_), unanswered_.front().sub_transfer});
    incoming_.reset();
    unanswered_.pop_front();
  }

  const std::vector<SliceStatus> outcomes = collect_landed();
  std::vector<Slice> slices;
  {
    const std::scoped_lock lock(peer_->mutex());
    slices = link_.exchange(*this, outcomes);
  }
  for (const Slice& slice : slices) queue(slice);
  // Woken with nothing to do: this is how it learns that the peer has closed the stream.
  if (was_idle && slices.empty() && input().peek(1)) throw Malformed("a reply to nothing");
}

bool ClientConnection::read_reply() {
  SliceReply reply{SliceStatus::receiving};
  while (reply.status == SliceStatus::receiving && reply.nbytes == 0) {
    const std::optional<std::string_view> header = input().peek(sizeof reply);
    if (!header) return false;
    reply = Reader(*header).get<SliceReply>();
    input().consume(sizeof reply);
  }
  const Slice& slice = unanswered_.front();
  const bool has_data = reply.status == SliceStatus::done && slice.sub_transfer->action == Action::read;
  if (reply.nbytes != (has_data ? slice.length : 0) || unanswered_.size() <= outbox_.size()) {
    throw Malformed("a reply doesn't match its request");
  }
  if (has_data) {
    incoming_.emplace(payload_of(slice));
  } else {
    arrivals_.push_back({reply.status, Payload(), slice.sub_transfer});
  }
  return true;
}

std::vector<SliceStatus> ClientConnection::collect_landed() {
  std::size_t landed = 0;
  bool unbroken = true;
  for (Arrival& arrival : arrivals_) {
    unbroken &= arrival.payload.land();
    landed += unbroken ? 1 : 0;
  }
  std::vector<SliceStatus> outcomes;
  for (; landed > 0; --landed, arrivals_.pop_front()) {
    const Arrival& arrival = arrivals_.front();
    if (!arrival.payload.failure().empty())
      report_failed(*arrival.sub_transfer, std::runtime_error(arrival.payload.failure()));
    outcomes.push_back(arrival.payload.cut() ? SliceStatus::failed : arrival.status);
  }
  return outcomes;
}

Payload ClientConnection::payload_of(const Slice& slice) {
  const SubTransfer& sub_transfer = *slice.sub_transfer;
  return {peer_->context(), sub_transfer.local.slice(slice.offset, slice.length), sub_transfer.place,
          AccessGuard::enter(sub_transfer.guard, this)};
}

void ClientConnection::queue(const Slice& slice) {
  const SubTransfer& sub_transfer = *slice.sub_transfer;
  const Layout wanted = sub_transfer.remote.slice(slice.offset, slice.length);
  Writer patterns;
  for (const Pattern& pattern : wanted.patterns()) patterns.pattern(pattern);
  const SliceRequest request{static_cast<std::uint16_t>(sub_transfer.action),
                             static_cast<std::uint16_t>(wanted.patterns().size()),
                             static_cast<std::uint32_t>(patterns.bytes().size()),
                             sub_transfer.targets[wanted.patterns().front().tag]->credential, slice.length};
  outbox_.push_back({encoded(request) + patterns.bytes(),
                     sub_transfer.action == Action::write ? payload_of(slice) : Payload(), false, slice.sub_transfer});
  unanswered_.push_back(slice);
}

std::string ClientConnection::substitute(const Message& message) {
  if (!message.payload.failure().empty())
    report_failed(*message.sub_transfer, std::runtime_error(message.payload.failure()));
  return empty_request();
}

void ClientConnection::ended(const Error& why) {
  arrivals_.clear();
  unanswered_.clear();
  const std::scoped_lock lock(peer_->mutex());
  link_.lane_ended(*this, why);
}

}  // namespace crossdock
