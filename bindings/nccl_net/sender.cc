#include "bindings/nccl_net/sender.h"

#include <algorithm>

#include "bindings/nccl_net/low_latency.h"
#include "bindings/nccl_net/reporting.h"
#include "crossdock/limits.h"

namespace crossdock::nccl_net {
namespace {

// An eager send reaches its receiver in one trip where an offer takes five. But it is copied more often, and takes the
// one path of the control connection.
constexpr std::size_t kMaxEagerBytes = 32 << 10;
// How far eager sends may run ahead of their receives. Later sends are offered, and so wait for the receiver.
constexpr std::uint64_t kEagerPerConnection = 512 << 10;
// A rank that is outside NCCL reads no notifications, and its engine refuses those beyond the limit.
constexpr std::uint64_t kEagerPerPeer = limits::kQueuedNotificationBytes / 2;

}  // namespace

Sender::Sender(Handle listener)
    : Connection(std::make_unique<Mailbox>(Network::get().endpoint()), std::move(listener)),
      hello_(other_end_.send(
          {.kind = MessageKind::hello, .number = static_cast<std::uint64_t>(mailbox_->handle().mailbox)},
          mailbox_->handle().ticket)),
      eager_to_peer_(Network::get().eager_count_for(other_end_.peer())) {}

Sender::~Sender() { *eager_to_peer_ -= eager_sent_ - eager_released_; }

Request* Sender::send(const char* data, std::size_t nbytes, Registration* registration) {
  return unless_failed([&]() -> Request* {
    Send& request = sends_[posted_ % sends_.size()];
    if (request.connection) return nullptr;
    if (nbytes > 0 && !registration) throw Misuse("a send's memory is not registered");
    read_messages();
    const std::string_view bytes(data, nbytes);
    request.awaits_read = !reserve_eager(nbytes);
    request.transfer = request.awaits_read ? offer(bytes, registration)
                                           : other_end_.send({.kind = MessageKind::data, .number = posted_}, bytes);
    request.connection = this;
    request.registration = registration;
    request.number = posted_++;
    request.nbytes = nbytes;
    return &request;
  });
}

bool Sender::reserve_eager(std::size_t nbytes) {
  const std::uint64_t cost = eager_cost(nbytes);
  if (nbytes > kMaxEagerBytes || eager_sent_ - eager_released_ + cost > kEagerPerConnection) return false;
  if (eager_to_peer_->fetch_add(cost) + cost > kEagerPerPeer) {
    *eager_to_peer_ -= cost;
    return false;
  }
  eager_sent_ += cost;
  return true;
}

Transfer Sender::offer(std::string_view bytes, Registration* registration) {
  Header header{.kind = MessageKind::offer, .number = posted_, .nbytes = bytes.size()};
  if (bytes.empty()) return other_end_.send(header);
  const Region& region = registration->buffer.region;
  header.registration = registration->index;
  header.offset = registration->offset_of(bytes.data(), bytes.size());
  header.has_flags = may_have_flags(bytes, region.nbytes()) ? 1 : 0;
  if (!registration->ticket.empty()) return other_end_.send(header);
  registration->ticket = Network::get().endpoint().export_span(region, Access::read);
  return other_end_.send(header, registration->ticket);
}

void Sender::read_messages() {
  for (std::deque<Message>& unread = mailbox_->collect(); !unread.empty(); unread.pop_front()) {
    const Header& header = unread.front().header;
    Send& request = sends_[header.number % sends_.size()];
    if (header.kind == MessageKind::taken && request.awaits_read && request.number == header.number) {
      request.awaits_read = false;
      request.transfer.reset();  // The offer has arrived, whatever becomes of its confirmation.
    } else if (header.kind == MessageKind::released && header.number >= eager_released_ &&
               header.number <= eager_sent_) {
      *eager_to_peer_ -= header.number - eager_released_;
      eager_released_ = header.number;
    } else {
      throw unexpected_message();
    }
    other_end_.on_message();
  }
}

bool Sender::has_ended(Request& request) {
  const Send& own = sends_[request.number % sends_.size()];
  if (own.transfer && !has_succeeded(*own.transfer)) return false;
  if (own.awaits_read) require_other_end([&] { return !own.awaits_read; });
  return !own.awaits_read;
}

// An eager send has been copied already, and revoking the registration's ticket stops the reads of the others.
bool Sender::stop_users_of(const Registration& registration) {
  return std::ranges::any_of(
      sends_, [&](const Send& request) { return request.awaits_read && request.registration == &registration; });
}

}  // namespace crossdock::nccl_net
