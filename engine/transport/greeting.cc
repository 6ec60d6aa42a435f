#include "engine/transport/greeting.h"

#include "engine/os/system.h"

namespace crossdock {

Greeting::Greeting(PeerState& peer, const Key& pairing_key, std::uint64_t epoch, ConnectionKind kind,
                   std::string_view transport)
    : peer_(peer.shared_from_this()),
      pairing_key_(pairing_key),
      hello_{peer.context().incarnation, os::random<Key>(), epoch, kind, std::string(transport)} {
  hello_.proof = key_for(Purpose::hello);
}

FramedStream Greeting::dial() const {
  return greet(FramedStream(std::make_unique<SocketStream>(peer_->tcp_paths())), {});
}

FramedStream Greeting::dial_local(os::Fd descriptor) const {
  std::vector<os::Fd> descriptors;
  descriptors.push_back(std::move(descriptor));
  return greet(FramedStream(local_address_of(peer_->incarnation()).dial()), std::move(descriptors));
}

FramedStream Greeting::greet(FramedStream stream, std::vector<os::Fd> descriptors) const {
  std::string bytes = preamble() + frame(FrameKind::connection_hello, hello_.encode(), descriptors.size());
  stream.queue(std::move(bytes), std::move(descriptors));
  stream.start_tls(TlsRole::client, key_for(Purpose::tls));
  return stream;
}

}  // namespace crossdock
