#include "bindings/nccl_net/receiver.h"

#include "bindings/nccl_net/low_latency.h"
#include "bindings/nccl_net/reporting.h"

namespace crossdock::nccl_net {
namespace {

// Eager sends are released in batches of this cost, which saves a message for nearly every short one.
constexpr std::uint64_t kReleaseBatch = 64 << 10;

}  // namespace

Receiver::~Receiver() {
  to_result([this] {
    const std::string line = "received " + std::to_string(received_bytes_) + " bytes from " + other_end_.peer().name() +
                             " at " + other_end_.peer().address();
    report(Severity::info, line.c_str());
  });
}

Request* Receiver::receive(char* data, std::size_t room, const Registration* registration) {
  return unless_failed([&]() -> Request* {
    Receive& request = receives_[posted_ % receives_.size()];
    if (request.connection) return nullptr;
    if (room > 0 && !registration) throw Misuse("a receive's memory is not registered");
    request.offset = room > 0 ? registration->offset_of(data, room) : 0;
    request.connection = this;
    request.registration = registration;
    request.number = posted_++;
    request.data = data;
    request.room = room;
    read_messages();
    return &request;
  });
}

void Receiver::read_messages() {
  std::deque<Message>& unread = mailbox_->collect();
  for (; matched_ < posted_ && !unread.empty(); ++matched_, unread.pop_front()) {
    match(receives_[matched_ % receives_.size()], unread.front());
    other_end_.on_message();
  }
  if (eager_received_ - eager_released_ < kReleaseBatch) return;
  // If this message is lost, the sender only offers more of its sends.
  other_end_.send({.kind = MessageKind::released, .number = eager_received_});
  eager_released_ = eager_received_;
}

void Receiver::match(Receive& request, const Message& message) {
  const Header& header = message.header;
  const bool eager = header.kind == MessageKind::data;
  // A notification that has timed out leaves a gap in the numbers, and the next must not take its place.
  if ((!eager && header.kind != MessageKind::offer) || header.number != request.number) throw unexpected_message();
  request.nbytes = eager ? message.body().size() : header.nbytes;
  if (request.nbytes > request.room) {
    throw std::invalid_argument(other_end_.peer().name() + " at " + other_end_.peer().address() + " sent " +
                                std::to_string(request.nbytes) + " bytes to a receive of " +
                                std::to_string(request.room) +
                                "; do the ranks' calls differ in size, or their NCCL_PROTO or NCCL_ALGO?");
  }
  if (!eager) return start_read(request, header, message.body());
  copy_in_order(message.body(), request.data);
  eager_received_ += eager_cost(request.nbytes);
}

// The receive ends only once the sender has been told. Otherwise this rank could finish and exit first, and the sender
// would report it as lost.
void Receiver::start_read(Receive& request, const Header& offer, std::string_view ticket) {
  const Header taken{.kind = MessageKind::taken, .number = request.number};
  if (request.nbytes == 0) {
    request.transfer = other_end_.send(taken);
    return;
  }
  Endpoint& endpoint = Network::get().endpoint();
  if (!ticket.empty()) sources_.insert_or_assign(offer.registration, endpoint.open(ticket));
  const auto found = sources_.find(offer.registration);
  if (found == sources_.end()) throw unexpected_message();
  const Remote& source = found->second;
  if (offer.offset > source.nbytes() || offer.nbytes > source.nbytes() - offer.offset) throw unexpected_message();

  if (offer.has_flags != 0) request.staging = Network::get().memory().take_staging(request.nbytes);
  const Span target = request.staging
                          ? request.staging->region.slice(0, request.nbytes)
                          : request.registration->buffer.region.slice(request.offset, request.offset + request.nbytes);
  request.transfer = endpoint.read(source.slice(offer.offset, offer.offset + offer.nbytes), target,
                                   {.notify = other_end_.encode(taken)});
}

bool Receiver::has_ended(Request& request) {
  const auto is_matched = [&] { return request.number < matched_; };
  if (!is_matched()) require_other_end(is_matched);
  if (!is_matched() || (request.transfer && !has_succeeded(*request.transfer))) return false;
  Receive& own = receives_[request.number % receives_.size()];
  if (own.staging) {
    copy_in_order({own.staging->data, own.nbytes}, own.data);
    Network::get().memory().give_back_staging(*std::exchange(own.staging, std::nullopt));
  }
  received_bytes_ += own.nbytes;
  return true;
}

bool Receiver::stop_users_of(const Registration& registration) {
  bool any = false;
  for (const Receive& request : receives_) {
    if (request.registration != &registration) continue;
    if (request.transfer) request.transfer->request_cancel();
    any = true;
  }
  for (const Receive& request : receives_) {
    if (request.registration == &registration && request.transfer) request.transfer->wait_for(Duration::max());
  }
  return any;
}

std::unique_ptr<Receiver> Listener::accept() {
  if (!mailbox_) throw Misuse("a listener accepts only one connection");
  std::deque<Message>& unread = mailbox_->collect();
  if (unread.empty()) return nullptr;
  const Message hello = std::move(unread.front());
  unread.pop_front();
  if (hello.header.kind != MessageKind::hello) throw unexpected_message();
  return std::make_unique<Receiver>(std::move(mailbox_),
                                    Handle{static_cast<MailboxId>(hello.header.number), std::string(hello.body())});
}

}  // namespace crossdock::nccl_net
