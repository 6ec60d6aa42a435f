#pragma once

// What all of a process's communicators share: the endpoint, and the routing of its notifications.

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "bindings/nccl_net/memory_table.h"
#include "bindings/nccl_net/messages.h"
#include "crossdock/endpoint.h"

namespace crossdock::nccl_net {

/// Thread-safe.
class Network {
 public:
  /// Starts the network at the first call, and throws if that fails. The network lasts as long as the process, because
  /// NCCL's threads may still be calling the plugin at exit.
  static Network& get();

  Endpoint& endpoint() { return endpoint_; }
  /// The endpoint whose tickets go into handles. It is `endpoint`, unless that has too many addresses for a handle.
  Endpoint& listening_endpoint() { return single_address_ ? *single_address_ : endpoint_; }
  MemoryTable& memory() { return memory_; }

  /// Returns the count of eager bytes that all senders to this peer share.
  std::shared_ptr<std::atomic<std::uint64_t>> eager_count_for(const Peer& peer);

  MailboxId open_mailbox();
  /// Drops the mailbox's messages, and those that arrive for it later.
  void close_mailbox(MailboxId mailbox) noexcept;
  /// Appends the messages that have arrived for the mailbox, in order.
  void collect(MailboxId mailbox, std::deque<Message>& messages);

 private:
  Network();

  void route_from(Endpoint& endpoint);

  Endpoint endpoint_;
  std::optional<Endpoint> single_address_;
  MemoryTable memory_{endpoint_};

  std::mutex mutex_;  ///< It is held from taking notifications to routing them, which keeps them in order.
  std::uint32_t mailboxes_opened_ = 0;
  std::map<MailboxId, std::vector<Message>> mailboxes_;
  std::map<std::string, std::weak_ptr<std::atomic<std::uint64_t>>> eager_counts_;  ///< By the peer's address.
};

}  // namespace crossdock::nccl_net
