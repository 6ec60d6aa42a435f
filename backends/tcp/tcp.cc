#include "backends/tcp/tcp.h"

#include <sys/epoll.h>

#include "engine/stream/stream_backend.h"

namespace crossdock {
namespace {

class SocketStream final : public Stream {
 public:
  SocketStream(os::Fd socket, std::string greeting) : socket_(std::move(socket)), greeting_(std::move(greeting)) {}

  std::size_t send(std::span<const iovec> data) override { return greet() ? os::send(socket_, data) : 0; }

  std::size_t receive(std::span<const iovec> room) override { return greet() ? os::receive(socket_, room) : 0; }

  os::Next await(bool sending, bool receiving) override {
    const std::uint32_t events = (sending || !greeting_.empty() ? EPOLLOUT : 0U) | (receiving ? EPOLLIN : 0U);
    return {.fd = socket_.get(), .events = events};
  }

 private:
  bool greet() {
    if (greeting_.empty()) return true;
    const iovec rest{greeting_.data(), greeting_.size()};
    greeting_.erase(0, os::send(socket_, {&rest, 1}));
    return greeting_.empty();
  }

  os::Fd socket_;
  std::string greeting_;
};

class Tcp final : public StreamBackend {
 public:
  explicit Tcp(const BackendContext& context)
      : StreamBackend("tcp", {.path = "stream", .bulk_streams = static_cast<unsigned>(context.settings.tcp_streams)}) {}

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    return std::make_unique<SocketStream>(peer.address.dial(), greeting(0));
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return std::make_unique<SocketStream>(std::move(socket), "");
  }
};

}  // namespace

std::unique_ptr<Backend> make_tcp(const BackendContext& context) { return std::make_unique<Tcp>(context); }

}  // namespace crossdock
