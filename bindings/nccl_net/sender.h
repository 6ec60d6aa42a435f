#pragma once

// The sending end of a connection.

#include <array>
#include <atomic>
#include <memory>

#include "bindings/nccl_net/connection.h"

namespace crossdock::nccl_net {

class Sender final : public Connection {
 public:
  /// Starts to connect to the listener.
  explicit Sender(Handle listener);
  ~Sender() override;

  /// Whether the listener's process has been reached. Throws if it can't be.
  bool is_connected() const { return has_succeeded(hello_); }
  /// Returns null if the connection holds too many requests. An empty send needs no registration.
  Request* send(const char* data, std::size_t nbytes, Registration* registration);

 private:
  struct Send : Request {
    bool awaits_read = false;
  };

  void read_messages() override;
  bool has_ended(Request& request) override;
  bool stop_users_of(const Registration& registration) override;

  /// Returns whether a send of this size may travel in a notification, and counts it if so.
  bool reserve_eager(std::size_t nbytes);
  Transfer offer(std::string_view bytes, Registration* registration);

  const Transfer hello_;
  std::array<Send, kMaxRequests> sends_;
  std::uint64_t posted_ = 0;

  // These are sums of `eager_cost`.
  std::uint64_t eager_sent_ = 0;
  std::uint64_t eager_released_ = 0;
  const std::shared_ptr<std::atomic<std::uint64_t>> eager_to_peer_;
};

}  // namespace crossdock::nccl_net
