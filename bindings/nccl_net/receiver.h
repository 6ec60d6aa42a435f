#pragma once

// The receiving end of a connection, and the listener from which it comes.

#include <array>
#include <map>
#include <memory>
#include <optional>

#include "bindings/nccl_net/connection.h"

namespace crossdock::nccl_net {

class Receiver final : public Connection {
 public:
  Receiver(std::unique_ptr<Mailbox> mailbox, Handle sender) : Connection(std::move(mailbox), std::move(sender)) {}
  ~Receiver() override;

  /// Returns null if the connection holds too many requests. An empty receive needs no registration.
  Request* receive(char* data, std::size_t room, const Registration* registration);

 private:
  struct Receive : Request {
    char* data = nullptr;
    std::uint64_t offset = 0;  ///< Where `data` is in the registration.
    std::size_t room = 0;
    std::optional<HostBuffer> staging;  ///< Where bytes that may have flags are read to.
  };

  void read_messages() override;
  bool has_ended(Request& request) override;
  bool stop_users_of(const Registration& registration) override;

  void match(Receive& request, const Message& message);
  void start_read(Receive& request, const Header& offer, std::string_view ticket);

  std::array<Receive, kMaxRequests> receives_;
  std::uint64_t posted_ = 0;
  std::uint64_t matched_ = 0;
  std::uint64_t received_bytes_ = 0;
  std::map<std::uint16_t, Remote> sources_;  ///< The sender's registrations, by index.

  // These are sums of `eager_cost`.
  std::uint64_t eager_received_ = 0;
  std::uint64_t eager_released_ = 0;
};

/// Waits for one sender. One thread uses it at a time.
class Listener {
 public:
  Listener() : mailbox_(std::make_unique<Mailbox>(Network::get().listening_endpoint())) {}

  /// Only for use before `accept`.
  const Handle& handle() const { return mailbox_->handle(); }
  /// Returns null if no sender has connected yet.
  std::unique_ptr<Receiver> accept();

 private:
  std::unique_ptr<Mailbox> mailbox_;  ///< The receiver takes it over.
};

}  // namespace crossdock::nccl_net
