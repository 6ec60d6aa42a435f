#include "backends/tcp/tcp.h"

#include "engine/stream/stream_backend.h"
#include "engine/transport/socket_stream.h"

namespace crossdock {
namespace {

class Tcp final : public StreamBackend {
 public:
  explicit Tcp(const BackendContext& context)
      : StreamBackend("tcp", {.path = "stream", .bulk_streams = static_cast<unsigned>(context.settings.tcp_streams)}) {}

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    return std::make_unique<SocketStream>(peer.address.dial(), greeting(0));
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return std::make_unique<SocketStream>(std::move(socket));
  }
};

}  // namespace

std::unique_ptr<Backend> make_tcp(const BackendContext& context) { return std::make_unique<Tcp>(context); }

}  // namespace crossdock
