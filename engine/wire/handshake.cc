#include "engine/wire/handshake.h"

#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxTransports = 32;

Writer without_proof(const ConnectionHello& hello) {
  Writer out;
  out.put(hello.from).put(hello.nonce).put(hello.epoch).put(hello.kind).text(hello.transport);
  return out;
}

}  // namespace

Key Hello::tls_key(const Key& secret, const Identity& ours, const PublicKey& theirs) const {
  return derive_key(secret, Purpose::tls, ours.shared_secret(theirs) + encode());
}

std::string Hello::encode() const {
  Writer out;
  out.put(from).put(to).put(nonce).put(pairing_proof).count(tickets.size());
  for (const TicketProof& ticket : tickets) out.put(ticket);
  return out.take();
}

Hello Hello::read(Reader& in) {
  Hello hello{in.get<PublicKey>(), in.get<Incarnation>(), in.get<Key>(), in.get<Key>()};
  for (std::uint32_t left = in.count(kMaxTickets); left > 0; --left) hello.tickets.push_back(in.get<TicketProof>());
  in.finish();
  return hello;
}

std::string Proceed::encode() const { return Writer().put(from).put(secret).take(); }

Proceed Proceed::read(Reader& in) {
  const Proceed proceed{in.get<PublicKey>(), in.count(Hello::kMaxTickets)};
  in.finish();
  return proceed;
}

std::string EndpointInfo::encode() const {
  Writer out;
  out.text(name)
      .text(addresses)
      .text(boot_id)
      .put(key)
      .flag(encrypts_data)
      .flag(allows_compression)
      .count(transports.size());
  for (const std::string& transport : transports) out.text(transport);
  return out.take();
}

EndpointInfo EndpointInfo::read(Reader& in) {
  EndpointInfo endpoint;
  endpoint.name = in.text(limits::kNameBytes);
  endpoint.addresses = in.text(os::kMaxAddressListBytes);
  endpoint.boot_id = in.text(limits::kNameBytes);
  endpoint.key = in.get<Key>();
  endpoint.encrypts_data = in.flag();
  endpoint.allows_compression = in.flag();
  for (std::uint32_t left = in.count(kMaxTransports); left > 0; --left) {
    endpoint.transports.push_back(printable(in.text(limits::kNameBytes)));
  }
  in.finish();
  return endpoint;
}

Key ConnectionHello::key_for(Purpose purpose, const Key& pairing_key) const {
  return derive_key(pairing_key, purpose, without_proof(*this).bytes());
}

std::string ConnectionHello::encode() const { return without_proof(*this).put(proof).take(); }

ConnectionHello ConnectionHello::read(Reader& in) {
  ConnectionHello hello{in.get<Incarnation>(),
                        in.get<Key>(),
                        in.get<std::uint64_t>(),
                        in.choice(ConnectionKind::bulk, ConnectionKind::extra),
                        std::string(in.text(limits::kNameBytes)),
                        in.get<Key>()};
  in.finish();
  return hello;
}

os::Address local_address_of(Incarnation incarnation) {
  return os::Address::local(fmt::format("crossdock-{:x}", static_cast<std::uint64_t>(incarnation)));
}

}  // namespace crossdock
