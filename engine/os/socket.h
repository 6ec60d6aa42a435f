#pragma once

// Non-blocking TCP and Unix-domain ("local") sockets.

#include <sys/socket.h>
#include <sys/uio.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/os/fd.h"

namespace crossdock::os {

inline constexpr std::size_t kMaxAddresses = 16;  ///< That one endpoint listens on.
inline constexpr std::size_t kMaxAddressListBytes = 80 * kMaxAddresses;

class Address {
 public:
  /// Parses "host", "host:port", "[v6]" or "[v6]:port". Asks DNS only with `allow_names`. Throws std::invalid_argument.
  static Address parse(std::string_view text, bool allow_names);
  /// Parses from 1 to kMaxAddresses addresses, as `parse` does each. It drops repeats.
  static std::vector<Address> parse_list(std::string_view text, bool allow_names);
  /// Returns the abstract address of a local socket. The name is visible in one network namespace, and leaves no file.
  static Address local(std::string_view name);
  static Address of(const Fd& socket);

  bool is_local() const { return storage_.ss_family == AF_UNIX; }
  bool is_ipv6() const { return storage_.ss_family == AF_INET6; }
  bool is_wildcard() const;
  bool is_loopback() const;
  std::string host() const;
  std::string port() const;
  std::string text() const;
  /// How many leading bytes the two hosts share, or -1 if they are of different families.
  int common_prefix_bytes(const Address& other) const;

  Fd listen() const;
  /// Returns at once. If a TCP connection fails later, the first send reports the failure. The port of
  /// `source` is ignored.
  Fd dial(const std::optional<Address>& source = {}) const;

 private:
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  Fd open() const;
  std::string_view host_bytes() const;

  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

/// Returns the addresses with commas between them.
std::string text_of(std::span<const Address> addresses);
/// Returns the first address of such a list.
inline std::string first_address_of(const std::string& list) { return list.substr(0, list.find(',')); }

/// Whether a socket that was dialled has connected. Throws if it has failed to.
bool is_connected(const Fd& socket);

/// Returns no descriptor if no connection is waiting.
Fd accept(const Fd& listener);

/// Returns the process at the other end of a local socket, or 0 if that process is outside our PID namespace.
pid_t peer_pid(const Fd& socket);

inline constexpr std::size_t kMaxDescriptorsPerSend = 64;

/// These return 0 if they would block, and throw SystemError once the connection has ended. If this process has no room
/// for the descriptors that arrive, the bytes are still returned, and the list ends with an empty descriptor.
std::size_t send(const Fd& socket, std::span<const iovec> data, std::span<const Fd> descriptors = {});
std::size_t receive(const Fd& socket, std::span<const iovec> buffers, std::vector<Fd>* descriptors = nullptr);

}  // namespace crossdock::os
