#pragma once

// What a sender and a receiver have in common. A connection carries messages one way, and the nth send meets the nth
// receive. A short send travels in a notification. A longer one is offered, and the receiver reads it. So no other
// process ever writes to NCCL's memory, and a receiver can abort without waiting for anyone.

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bindings/nccl_net/mailbox.h"

namespace crossdock::nccl_net {

class Connection;

/// One buffer, as it is registered with one connection.
struct Registration {
  /// Returns where the bytes start in the buffer. Throws if they are not all in it.
  std::uint64_t offset_of(const char* data, std::size_t nbytes) const;

  HostBuffer buffer;
  std::uint16_t index;  ///< Its place in the connection's table. A later registration may take the same place.
  std::string ticket;   ///< A sender exports the buffer when it first offers a part of it.
};

struct Request {
  Connection* connection = nullptr;  ///< Null unless NCCL holds the request.
  const Registration* registration = nullptr;
  std::uint64_t number = 0;  ///< How many requests the connection has had before this one.
  std::size_t nbytes = 0;
  std::optional<Transfer> transfer;
};

/// Thread-safe: NCCL sets a connection up on one thread, and moves its data on another. No call waits for the other
/// rank, except a sender's `deregister` and `close`.
class Connection {
 public:
  virtual ~Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  Registration* register_memory(char* data, std::size_t nbytes);
  /// Returns once nothing can touch the memory through this connection. A request that still uses the memory fails the
  /// connection. If this call throws, the memory must not be freed.
  void deregister(const Registration* registration);
  /// Returns the request's size once it has ended, and then frees the request.
  std::optional<std::size_t> test(Request& request);
  /// Deregisters what is left.
  void close();

 protected:
  Connection(std::unique_ptr<Mailbox> mailbox, Handle other_end);

  /// Runs the function under the lock. The first error ends the connection, and later calls throw it again.
  template <class Function>
  auto unless_failed(const Function& function) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
      return function();
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  }

  /// Call this while `has_come` is false for want of a message. Throws if the message can't come any more.
  template <class Condition>
  void require_other_end(const Condition& has_come) {
    const std::optional<Error> error = other_end_.probe();
    if (!error) return;
    read_messages();  // The other rank may have sent the message just before it went.
    if (!has_come()) throw Error(*error);
  }

  /// Returns whether the transfer has succeeded, and throws if it has failed.
  static bool has_succeeded(const Transfer& transfer);

  const std::unique_ptr<Mailbox> mailbox_;
  RemoteMailbox other_end_;

 private:
  // These three run under the lock.
  virtual void read_messages() = 0;
  virtual bool has_ended(Request& request) = 0;
  /// Stops the requests that use the registration, and returns whether there were any.
  virtual bool stop_users_of(const Registration& registration) = 0;

  void fail(const std::exception_ptr& error) noexcept;
  void release(std::unique_ptr<Registration>& registration);

  std::mutex mutex_;
  std::exception_ptr failure_;
  std::vector<std::unique_ptr<Registration>> registrations_;  ///< By index. A free place is null.
};

}  // namespace crossdock::nccl_net
