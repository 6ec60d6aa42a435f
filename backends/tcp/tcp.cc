#include "backends/tcp/tcp.h"

#include "engine/stream/after_handshake.h"
#include "engine/stream/stream_backend.h"
#include "engine/transport/socket_stream.h"

namespace crossdock {
namespace {

std::unique_ptr<Stream> cleartext_stream(os::Fd socket) { return std::make_unique<SocketStream>(std::move(socket)); }

class Tcp final : public StreamBackend {
 public:
  explicit Tcp(const BackendContext& context)
      : StreamBackend("tcp", {.path = "stream", .bulk_streams = static_cast<unsigned>(context.settings.tcp_streams)}) {}

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    if (peer.encrypts_data) return greeting.dial().release();
    return std::make_unique<AfterHandshake>(greeting.dial(), cleartext_stream);
  }

  std::unique_ptr<Stream> accept(const PeerInfo& peer, FramedStream socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return peer.encrypts_data ? socket.release() : cleartext_stream(socket.release_socket());
  }
};

}  // namespace

std::unique_ptr<Backend> make_tcp(const BackendContext& context) { return std::make_unique<Tcp>(context); }

}  // namespace crossdock
