#include "bindings/nccl_net/network.h"

#include <unistd.h>

#include "bindings/nccl_net/interfaces.h"
#include "bindings/nccl_net/reporting.h"

namespace crossdock::nccl_net {
namespace {

// The name is a part of each ticket, and the default name would leave no room for the address in a handle.
std::string short_name() { return "nccl-" + std::to_string(getpid()); }

}  // namespace

Network& Network::get() {
  static Network& network = *new Network;
  return network;
}

Network::Network() : endpoint_({.name = short_name(), .listen = address_chosen_for_nccl()}) {
  const std::string sample = endpoint_.export_named({});
  endpoint_.revoke(sample).wait();
  if (sample.size() > Handle::kMaxTicketBytes) {
    single_address_.emplace(
        EndpointOptions{.name = short_name(), .listen = host_of(endpoint_), .settings = {{"threads", "1"}}});
  }
  std::string line = endpoint_.name() + " listens at " + endpoint_.address() + ", with the transports";
  for (const std::string& transport : endpoint_.transports()) line.append(" ").append(transport);
  report(Severity::info, line.c_str());
}

std::shared_ptr<std::atomic<std::uint64_t>> Network::eager_count_for(const Peer& peer) {
  const std::scoped_lock lock(mutex_);
  if (auto count = eager_counts_[peer.address()].lock()) return count;
  std::erase_if(eager_counts_, [](const auto& entry) { return entry.second.expired(); });
  auto count = std::make_shared<std::atomic<std::uint64_t>>(0);
  eager_counts_[peer.address()] = count;
  return count;
}

MailboxId Network::open_mailbox() {
  const std::scoped_lock lock(mutex_);
  for (;;) {
    const MailboxId mailbox{++mailboxes_opened_};
    if (mailboxes_.try_emplace(mailbox).second) return mailbox;
  }
}

void Network::close_mailbox(MailboxId mailbox) noexcept {
  const std::scoped_lock lock(mutex_);
  mailboxes_.erase(mailbox);
}

void Network::collect(MailboxId mailbox, std::deque<Message>& messages) {
  const std::scoped_lock lock(mutex_);
  route_from(endpoint_);
  if (single_address_) route_from(*single_address_);
  std::vector<Message>& arrived = mailboxes_.at(mailbox);
  for (Message& message : arrived) messages.push_back(std::move(message));
  arrived.clear();
}

void Network::route_from(Endpoint& endpoint) {
  for (Notification& notification : endpoint.notifications()) {
    std::optional<Message> message = Message::decode(std::move(notification.payload));
    const auto mailbox = message ? mailboxes_.find(message->header.to) : mailboxes_.end();
    if (mailbox != mailboxes_.end()) mailbox->second.push_back(std::move(*message));
  }
}

}  // namespace crossdock::nccl_net
