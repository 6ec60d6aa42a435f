#pragma once

#include <functional>
#include <memory>

#include "engine/transport/framed_stream.h"

namespace crossdock {

/// The dialler's end of a stream that needs a bare socket. It moves no byte until the TLS handshake has proved who is
/// at the other end. It then drops TLS, makes the real stream from the socket, and forwards to that.
class AfterHandshake final : public Stream {
 public:
  using Factory = std::function<std::unique_ptr<Stream>(os::Fd)>;

  AfterHandshake(FramedStream socket, Factory factory)
      : socket_(std::make_unique<FramedStream>(std::move(socket))), factory_(std::move(factory)) {}

  std::size_t send(std::span<const iovec> data) override { return ready() ? stream_->send(data) : 0; }
  std::size_t receive(std::span<const iovec> buffers) override { return ready() ? stream_->receive(buffers) : 0; }

  os::Next await(bool sending, bool receiving) override {
    if (stream_) return stream_->await(sending, receiving);
    const os::Next next = socket_->await();
    return ready() ? os::Next::again() : next;
  }

 private:
  bool ready() {
    if (stream_ || !socket_->finish_handshake()) return stream_ != nullptr;
    stream_ = std::exchange(factory_, nullptr)(socket_->release_socket());
    socket_.reset();
    return true;
  }

  std::unique_ptr<FramedStream> socket_;
  Factory factory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace crossdock
