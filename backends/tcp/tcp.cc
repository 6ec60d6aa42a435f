#include "backends/tcp/tcp.h"

#include <algorithm>

#include "engine/os/system.h"
#include "engine/stream/after_handshake.h"
#include "engine/stream/connection_budget.h"
#include "engine/stream/stream_backend.h"
#include "engine/transport/socket_stream.h"

namespace crossdock {
namespace {

std::unique_ptr<Stream> cleartext_stream(os::Fd socket) { return std::make_unique<SocketStream>(std::move(socket)); }

// A link starts with enough connections to keep several cores busy.
StreamBackend::Options options_for(unsigned most) {
  return {.path = "stream",
          .bulk_streams = std::min(std::clamp(os::usable_cores() / 2, 2U, 4U), most),
          .max_bulk_streams = most,
          .may_compress = true};
}

class Tcp final : public StreamBackend {
 public:
  explicit Tcp(const BackendContext& context)
      : StreamBackend("tcp", options_for(static_cast<unsigned>(context.settings.tcp_streams))) {}

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    if (peer.encrypts_data) return greeting.dial().release();
    return std::make_unique<AfterHandshake>(greeting.dial(), cleartext_stream);
  }

  std::unique_ptr<Stream> accept(const PeerInfo& peer, FramedStream socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return peer.encrypts_data ? socket.release() : cleartext_stream(socket.release_socket());
  }

  ConnectionBudget* budget() override { return budget_.get(); }

 private:
  const std::shared_ptr<ConnectionBudget> budget_ = std::make_shared<ConnectionBudget>();
};

}  // namespace

std::unique_ptr<Backend> make_tcp(const BackendContext& context) { return std::make_unique<Tcp>(context); }

}  // namespace crossdock
