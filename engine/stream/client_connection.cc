#include "engine/stream/client_connection.h"

#include "engine/stream/stream_link.h"

namespace crossdock {

ClientConnection::ClientConnection(StreamLink& link, LinkHost& host, StreamBackend& backend, ConnectionKind kind,
                                   Instant start)
    : Connection(host.peer(), kind, backend.budget()),
      link_(link),
      greeting_(make_greeting(backend, host.status())),
      handles_(greeting_.handles()),
      dial_(make_dial_function(backend, host.status(), greeting_)),
      joined_(kind != ConnectionKind::extra) {
  start_at_ = start;
  if (!joined_) send_queue_.push_back({empty_request(), Payload()});
}

void ClientConnection::process() {
  enter_budget(&link_);
  if (!attached()) dial_();
  if (!has_joined() && next_reply()) joined_ = true;
  const bool was_idle = has_joined() && awaiting_reply_.empty();
  while (!awaiting_reply_.empty() && (incoming_ || read_reply())) {
    if (incoming_ && !incoming_->receive(input())) break;
    if (incoming_) replied_.push_back({SliceStatus::done, std::move(*incoming_), awaiting_reply_.front().sub_transfer});
    incoming_.reset();
    awaiting_reply_.pop_front();
  }

  const std::vector<SliceStatus> statuses = collect_finished();
  std::vector<Slice> slices;
  {
    const std::scoped_lock lock(peer_->mutex());
    slices = link_.exchange(*this, statuses);
  }
  for (const Slice& slice : slices) queue(slice);
  // An idle connection must read too, because that is how it learns that the peer has closed the stream.
  if (was_idle && slices.empty() && next_reply()) throw Malformed("a reply to nothing");
}

std::optional<SliceReply> ClientConnection::next_reply() {
  while (const std::optional<std::string_view> header = input().peek(sizeof(SliceReply))) {
    const auto reply = Reader(*header).get<SliceReply>();
    input().consume(sizeof reply);
    const bool is_report = reply.status == SliceStatus::receiving || reply.status == SliceStatus::closing;
    if (!is_report || reply.nbytes != 0) return reply;
    if (reply.status == SliceStatus::closing) ask_to_close();
  }
  return {};
}

bool ClientConnection::read_reply() {
  const std::optional<SliceReply> next = next_reply();
  if (!next) return false;
  const SliceReply reply = *next;
  const Slice& slice = awaiting_reply_.front();
  const bool has_data = reply.status == SliceStatus::done && slice.sub_transfer->action == Action::read;
  if (reply.nbytes != (has_data ? slice.length : 0) || awaiting_reply_.size() <= send_queue_.size()) {
    throw Malformed("a reply doesn't match its request");
  }
  if (has_data) {
    incoming_.emplace(payload_of(slice));
  } else {
    replied_.push_back({reply.status, Payload(), slice.sub_transfer});
  }
  return true;
}

std::vector<SliceStatus> ClientConnection::collect_finished() {
  std::size_t finished = 0;
  bool all_finished = true;
  // Every payload is polled, so that their kernels overlap, but the statuses are reported in order.
  for (RepliedSlice& replied : replied_) {
    all_finished &= replied.payload.unpack();
    finished += all_finished ? 1 : 0;
  }
  std::vector<SliceStatus> statuses;
  for (; finished > 0; --finished, replied_.pop_front()) {
    const RepliedSlice& replied = replied_.front();
    if (!replied.payload.failure().empty())
      report_failed(*replied.sub_transfer, std::runtime_error(replied.payload.failure()));
    statuses.push_back(replied.payload.aborted() ? SliceStatus::failed : replied.status);
  }
  return statuses;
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
  const SliceRequest request{
      static_cast<std::uint16_t>(sub_transfer.action), static_cast<std::uint16_t>(wanted.patterns().size()),
      static_cast<std::uint32_t>(patterns.bytes().size()),
      handles_.prove(sub_transfer.targets[wanted.patterns().front().tag]->credential), slice.length};
  send_queue_.push_back({encoded(request) + patterns.bytes(),
                         sub_transfer.action == Action::write ? payload_of(slice) : Payload(), false,
                         slice.sub_transfer});
  awaiting_reply_.push_back(slice);
}

std::string ClientConnection::replacement_header(const Message& message) {
  if (!message.payload.failure().empty())
    report_failed(*message.sub_transfer, std::runtime_error(message.payload.failure()));
  return empty_request();
}

void ClientConnection::on_ended(const Error& why) {
  replied_.clear();
  awaiting_reply_.clear();
  const std::scoped_lock lock(peer_->mutex());
  link_.connection_ended(*this, why);
}

}  // namespace crossdock
