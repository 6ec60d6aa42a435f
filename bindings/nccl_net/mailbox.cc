#include "bindings/nccl_net/mailbox.h"

#include <algorithm>

#include "bindings/nccl_net/reporting.h"

namespace crossdock::nccl_net {
namespace {

constexpr Duration kLongestProbePause = std::chrono::milliseconds(250);
constexpr int kProbesPerTimeout = 20;

}  // namespace

Mailbox::Mailbox(Endpoint& endpoint) : endpoint_(endpoint), handle_{.ticket = endpoint.export_named({})} {
  handle_.mailbox = Network::get().open_mailbox();
}

Mailbox::~Mailbox() {
  revoke();
  to_result([this] { Network::get().close_mailbox(handle_.mailbox); });
}

std::deque<Message>& Mailbox::collect() {
  Network::get().collect(handle_.mailbox, unread_);
  return unread_;
}

void Mailbox::revoke() noexcept {
  // The ticket covers no memory, so there is no fence to wait for.
  to_result([this] { static_cast<void>(endpoint_.revoke(handle_.ticket)); });
}

RemoteMailbox::RemoteMailbox(Handle handle)
    : endpoint_(Network::get().endpoint()),
      handle_(std::move(handle)),
      opened_(endpoint_.open(handle_.ticket)),
      peer_(peer_of(opened_)) {}

std::string RemoteMailbox::encode(Header header, std::string_view body) const {
  header.to = handle_.mailbox;
  return header.encode(body);
}

Transfer RemoteMailbox::send(const Header& header, std::string_view body) const {
  return endpoint_.notify(peer_, encode(header, body));
}

std::optional<Error> RemoteMailbox::probe() {
  if (!probe_) {
    // A thread of the owner's confirms each opening of a ticket, and an empty read waits for that. Unlike a
    // notification, this leaves nothing in the queue of a rank that calls no collective for hours.
    const Duration pause = std::min(endpoint_.timeout() / kProbesPerTimeout, kLongestProbePause);
    if (Clock::now() - last_heard_ >= pause) probe_ = endpoint_.read(endpoint_.open(handle_.ticket), {});
    return {};
  }
  if (!probe_->done()) return {};
  const Error* error = probe_->error();
  if (!error) {
    on_message();
    return {};
  }
  const std::string rank = "the rank " + peer_.name() + " at " + peer_.address();
  if (error->fault() == Fault::access_denied) return Error(Fault::peer_lost, rank + " has closed the connection");
  return Error(error->fault(), rank + " does not answer: " + error->what());
}

void RemoteMailbox::on_message() {
  probe_.reset();
  last_heard_ = Clock::now();
}

}  // namespace crossdock::nccl_net
