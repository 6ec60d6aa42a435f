#pragma once

// Non-blocking TCP and Unix-domain ("local") sockets.

#include <sys/socket.h>
#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/os/fd.h"

namespace crossdock::os {

class Address {
 public:
  /// Parses "host", "host:port", "[v6]" or "[v6]:port". Asks DNS only with `allow_names`. Throws std::invalid_argument.
  static Address parse(std::string_view text, bool allow_names);
  /// Returns the abstract address of a local socket. The name is visible in one network namespace, and leaves no file.
  static Address local(std::string_view name);
  static Address of(const Fd& socket);

  bool is_local() const { return storage_.ss_family == AF_UNIX; }
  bool is_ipv6() const { return storage_.ss_family == AF_INET6; }
  bool is_wildcard() const;
  std::string host() const;
  std::string port() const;
  std::string text() const;

  Fd listen() const;
  /// Returns at once. If a TCP connection fails later, the first send reports the failure.
  Fd dial() const;

 private:
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  Fd open() const;

  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

/// Returns no descriptor if no connection is waiting.
Fd accept(const Fd& listener);

/// Returns the process at the other end of a local socket, or 0 if that process is outside our PID namespace.
pid_t peer_pid(const Fd& socket);

inline constexpr std::size_t kMaxDescriptorsPerSend = 64;

/// These return 0 if they would block, and throw SystemError once the connection has ended.
std::size_t send(const Fd& socket, std::span<const iovec> data, std::span<const Fd> descriptors = {});
std::size_t receive(const Fd& socket, std::span<const iovec> buffers, std::vector<Fd>* descriptors = nullptr);

}  // namespace crossdock::os
