#pragma once

#include <sys/epoll.h>

#include <string>

#include "engine/os/socket.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// A stream over a non-blocking socket.
class SocketStream final : public Stream {
 public:
  /// The greeting is sent ahead of all other bytes, as soon as the socket has connected.
  explicit SocketStream(os::Fd socket, std::string greeting = {})
      : socket_(std::move(socket)), greeting_(std::move(greeting)) {}

  const os::Fd& socket() const { return socket_; }

  std::size_t send(std::span<const iovec> data) override { return send_greeting() ? os::send(socket_, data) : 0; }

  std::size_t receive(std::span<const iovec> buffers) override {
    return send_greeting() ? os::receive(socket_, buffers) : 0;
  }

  os::Next await(bool sending, bool receiving) override {
    const std::uint32_t events = (sending || !greeting_.empty() ? EPOLLOUT : 0U) | (receiving ? EPOLLIN : 0U);
    return {.fd = socket_.get(), .events = events};
  }

 private:
  /// Returns whether the whole greeting has been sent.
  bool send_greeting() {
    if (greeting_.empty()) return true;
    const iovec rest{greeting_.data(), greeting_.size()};
    greeting_.erase(0, os::send(socket_, {&rest, 1}));
    return greeting_.empty();
  }

  os::Fd socket_;
  std::string greeting_;
};

}  // namespace crossdock
