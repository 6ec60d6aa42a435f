#include "engine/stream/client_connection.h"

#include <cstring>

#include "engine/compression/frame.h"
#include "engine/stream/stream_link.h"

namespace crossdock {

ClientConnection::ClientConnection(StreamLink& link, LinkHost& host, StreamBackend& backend, ConnectionKind kind,
                                   Instant start)
    : Connection(host.peer(), kind, backend.budget()),
      link_(link),
      dialler_(host, backend, kind),
      handles_(dialler_.handles()),
      joined_(kind != ConnectionKind::extra) {
  start_at_ = start;
  if (!joined_) send_queue_.push_back({empty_request(), Payload()});
}

void ClientConnection::process() {
  enter_budget(&link_);
  if (!attached()) attach(dialler_.dial());
  if (!has_joined() && next_reply()) joined_ = true;
  const bool was_idle = has_joined() && awaiting_reply_.empty();
  while (!awaiting_reply_.empty() && (incoming_ || read_reply())) {
    if (incoming_ && !incoming_->receive(input())) break;
    const AwaitedSlice& slice = awaiting_reply_.front();
    if (incoming_)
      replied_.push_back({{SliceStatus::done, slice.saved_bytes}, std::move(*incoming_), slice.sub_transfer});
    incoming_.reset();
    awaiting_reply_.pop_front();
  }

  const std::vector<SliceOutcome> outcomes = collect_finished();
  std::vector<Slice> slices;
  {
    const std::scoped_lock lock(peer_->mutex());
    slices = link_.exchange(*this, outcomes);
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
  AwaitedSlice& slice = awaiting_reply_.front();
  const bool has_data = reply.status == SliceStatus::done && slice.sub_transfer->action == Action::read;
  const bool has_frame =
      has_data && slice.compressible && reply.nbytes > 0 && reply.nbytes <= compression::max_frame_bytes(slice.length);
  if ((!has_frame && reply.nbytes != (has_data ? slice.length : 0)) || awaiting_reply_.size() <= send_queue_.size()) {
    throw Malformed("a reply doesn't match its request");
  }
  if (has_data) {
    incoming_.emplace(payload_of(slice));
    if (has_frame) incoming_->expect_frame(reply.nbytes);
    slice.saved_bytes = slice.length - reply.nbytes;
  } else {
    replied_.push_back({{reply.status, slice.saved_bytes}, Payload(), slice.sub_transfer});
  }
  return true;
}

std::vector<SliceOutcome> ClientConnection::collect_finished() {
  std::size_t finished = 0;
  bool all_finished = true;
  // Every payload is polled, so that their kernels overlap, but the outcomes are reported in order.
  for (RepliedSlice& replied : replied_) {
    all_finished &= replied.payload.unpack();
    finished += all_finished ? 1 : 0;
  }
  std::vector<SliceOutcome> outcomes;
  for (; finished > 0; --finished, replied_.pop_front()) {
    const RepliedSlice& replied = replied_.front();
    if (!replied.payload.failure().empty())
      report_failed(*replied.sub_transfer, std::runtime_error(replied.payload.failure()));
    const SliceOutcome aborted{replied.payload.damaged() ? SliceStatus::damaged : SliceStatus::failed};
    outcomes.push_back(replied.payload.aborted() ? aborted : replied.outcome);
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
  const bool writes = sub_transfer.action == Action::write;
  const std::uint64_t max_frame_bytes = slice.compressible ? compression::max_frame_bytes(slice.length) : 0;
  const SliceRequest request{static_cast<std::uint16_t>(sub_transfer.action),
                             static_cast<std::uint16_t>(wanted.patterns().size()),
                             static_cast<std::uint32_t>(patterns.bytes().size()),
                             handles_.prove(sub_transfer.targets[wanted.patterns().front().tag]->credential),
                             static_cast<std::uint32_t>(slice.length),
                             static_cast<std::uint32_t>(writes ? 0 : max_frame_bytes)};
  send_queue_.push_back(
      {encoded(request) + patterns.bytes(), writes ? payload_of(slice) : Payload(), false, slice.sub_transfer});
  if (writes) send_queue_.back().payload.allow_frame(max_frame_bytes);
  awaiting_reply_.push_back({slice});
}

void ClientConnection::announce_frame(std::size_t position) {
  Message& message = send_queue_[position];
  const auto frame_bytes = static_cast<std::uint32_t>(message.payload.frame_bytes());
  std::memcpy(message.header.data() + offsetof(SliceRequest, frame_bytes), &frame_bytes, sizeof frame_bytes);
  // The two queues end with the same slices.
  AwaitedSlice& slice = awaiting_reply_[awaiting_reply_.size() - (send_queue_.size() - position)];
  slice.saved_bytes = slice.length - frame_bytes;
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
