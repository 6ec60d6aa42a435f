#include "engine/os/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "engine/os/setting_text.h"
#include "engine/os/text.h"

namespace crossdock::os {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int) * kMaxDescriptorsPerSend)> bytes;
};

void set_option(const Fd& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Accepted sockets inherit these options from their listener.
void tune_tcp(const Fd& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // Keepalives detect an idle peer whose machine has vanished, so that its resources can be freed.
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
}

std::pair<std::string_view, std::string_view> split_port(std::string_view text) {
  if (text.starts_with('[')) {
    const std::size_t close = text.find("]:");
    if (close != std::string_view::npos) return {text.substr(1, close - 1), text.substr(close + 2)};
    return {text.ends_with(']') ? text.substr(1, text.size() - 2) : text, "0"};
  }
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos || colon != text.rfind(':')) return {text, "0"};
  return {text.substr(0, colon), text.substr(colon + 1)};
}

// Detects the old forms that the resolver accepts but no user means. It reads 7000 as 0.0.27.88, and 010.0.0.1
// as 8.0.0.1.
bool is_irregular_ipv4(const std::string& host) {
  in_addr ignored{};
  return inet_aton(host.c_str(), &ignored) != 0 && inet_pton(AF_INET, host.c_str(), &ignored) != 1;
}

msghdr message_of(std::span<const iovec> parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return message;
}

}  // namespace

Address Address::parse(std::string_view text, bool allow_names) {
  const auto [host, port] = split_port(text);
  const auto refuse = [&](std::string_view why) {
    return std::invalid_argument(fmt::format("bad address '{}': {}", printable(text), why));
  };
  std::uint16_t number = 0;
  const auto parsed = std::from_chars(port.begin(), port.end(), number);
  if (parsed.ec != std::errc{} || parsed.ptr != port.end()) throw refuse("the port must be from 0 to 65535");
  if (host.empty() || printable(host) != host || host.find('/') != std::string_view::npos ||
      is_irregular_ipv4(std::string(host))) {
    throw refuse("expected host or host:port, such as 10.0.0.5:7000, or 0.0.0.0:7000 for every interface");
  }

  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV | (allow_names ? 0 : AI_NUMERICHOST);
  addrinfo* found = nullptr;
  const int failure = getaddrinfo(std::string(host).c_str(), std::string(port).c_str(), &hints, &found);
  if (failure != 0) throw refuse(gai_strerror(failure));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owned(found, freeaddrinfo);
  Address address;
  std::memcpy(&address.storage_, found->ai_addr, found->ai_addrlen);
  address.length_ = found->ai_addrlen;
  return address;
}

std::vector<Address> Address::parse_list(std::string_view text, bool allow_names) {
  // The added comma keeps an IPv6 host's brackets from being taken for those of a list.
  const bool is_quoted_list = text.starts_with("[\"") || text.starts_with("['");
  const std::vector<std::string> items = setting_text::items(fmt::format("{}{}", text, is_quoted_list ? "" : ","));
  const auto refuse = [&](std::string_view why) {
    return std::invalid_argument(fmt::format("bad address '{}': {}", printable(text), why));
  };
  if (items.empty()) return {parse(text, allow_names)};
  if (items.size() > kMaxAddresses) throw refuse(fmt::format("a list may have at most {} addresses", kMaxAddresses));
  std::vector<Address> addresses;
  for (const std::string& item : items) {
    const Address address = parse(item, allow_names);
    if (std::ranges::count(addresses, address.text(), &Address::text) == 0) addresses.push_back(address);
  }
  if (addresses.size() > 1 && std::ranges::any_of(addresses, &Address::is_wildcard)) {
    throw refuse("0.0.0.0 and [::] stand for every interface, so they can't be one of several");
  }
  return addresses;
}

std::string text_of(std::span<const Address> addresses) {
  std::string text;
  for (const Address& address : addresses) text += (text.empty() ? "" : ",") + address.text();
  return text;
}

Address Address::local(std::string_view name) {
  Address address;
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage_);
  local.sun_family = AF_UNIX;
  const std::size_t copied = name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
  address.length_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  return address;
}

Address Address::of(const Fd& socket) {
  Address address;
  address.length_ = sizeof address.storage_;
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address.storage_), &address.length_) != 0) {
    throw SystemError("read a socket's address");
  }
  return address;
}

bool Address::is_wildcard() const { return host() == "0.0.0.0" || host() == "::"; }

bool Address::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

std::string Address::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(raw(), length_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string Address::port() const {
  std::array<char, NI_MAXSERV> text{};
  getnameinfo(raw(), length_, nullptr, 0, text.data(), text.size(), NI_NUMERICSERV);
  return text.data();
}

std::string Address::text() const {
  if (is_local()) return "a local socket";
  return is_ipv6() ? fmt::format("[{}]:{}", host(), port()) : fmt::format("{}:{}", host(), port());
}

std::string_view Address::host_bytes() const {
  if (is_ipv6()) return {reinterpret_cast<const char*>(&reinterpret_cast<const sockaddr_in6&>(storage_).sin6_addr), 16};
  return {reinterpret_cast<const char*>(&reinterpret_cast<const sockaddr_in&>(storage_).sin_addr), 4};
}

int Address::common_prefix_bytes(const Address& other) const {
  if (storage_.ss_family != other.storage_.ss_family) return -1;
  const std::string_view ours = host_bytes();
  const std::string_view theirs = other.host_bytes();
  return static_cast<int>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
}

Fd Address::open() const {
  Fd socket(::socket(storage_.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket");
  if (!is_local()) tune_tcp(socket);
  return socket;
}

Fd Address::listen() const {
  Fd socket = open();
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(socket.get(), raw(), length_) != 0 || ::listen(socket.get(), SOMAXCONN) != 0) {
    const int number = errno;
    throw SystemError(
        fmt::format("listen on {}{}", text(), is_local() ? "" : " (`listen` or CROSSDOCK_LISTEN chooses it)"), number);
  }
  return socket;
}

Fd Address::dial(const std::optional<Address>& source) const {
  Fd socket = open();
  if (source) {
    // The port is then chosen when connecting, so that connections to different peers can share one.
    set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    const Address host = parse(source->host(), false);
    if (bind(socket.get(), host.raw(), host.length_) != 0) {
      const int number = errno;
      throw SystemError(fmt::format("connect from {}", source->host()), number);
    }
  }
  if (connect(socket.get(), raw(), length_) != 0 && errno != EINPROGRESS) {
    const int number = errno;
    throw SystemError(fmt::format("connect to {}", text()), number);
  }
  return socket;
}

bool is_connected(const Fd& socket) {
  pollfd watched{socket.get(), POLLOUT, 0};
  if (poll(&watched, 1, 0) != 1) return false;
  int failure = 0;
  socklen_t length = sizeof failure;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &failure, &length);
  if (failure != 0) throw SystemError("connect", failure);
  return true;
}

Fd accept(const Fd& listener) {
  const int socket = accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0 && (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR)) return {};
  return {socket, "accept a connection"};
}

pid_t peer_pid(const Fd& socket) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &length) == 0 ? credentials.pid : 0;
}

std::size_t send(const Fd& socket, std::span<const iovec> data, std::span<const Fd> descriptors) {
  msghdr message = message_of(data);
  ControlBuffer control;
  if (!descriptors.empty()) {
    if (descriptors.size() > kMaxDescriptorsPerSend) throw SystemError("send descriptors", E2BIG);
    control = {};
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(sizeof(int) * descriptors.size());
    auto* header = reinterpret_cast<cmsghdr*>(&control);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof(int) * descriptors.size());
    auto* numbers = reinterpret_cast<int*>(CMSG_DATA(header));
    for (const Fd& descriptor : descriptors) *numbers++ = descriptor.get();
  }
  const ssize_t sent = sendmsg(socket.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0) return static_cast<std::size_t>(sent);
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw SystemError("send");
}

std::size_t receive(const Fd& socket, std::span<const iovec> buffers, std::vector<Fd>* descriptors) {
  msghdr message = message_of(buffers);
  ControlBuffer control;
  if (descriptors) {
    message.msg_control = &control;
    message.msg_controllen = sizeof control;
  }
  const ssize_t got = recvmsg(socket.get(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  if (got <= 0) throw SystemError("receive", got == 0 ? ECONNRESET : errno);
  if (!descriptors) return static_cast<std::size_t>(got);

  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    const std::span numbers(reinterpret_cast<int*>(CMSG_DATA(header)), (header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    for (const int number : numbers) descriptors->emplace_back(number, "receive a descriptor");
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) descriptors->emplace_back();
  return static_cast<std::size_t>(got);
}

}  // namespace crossdock::os
