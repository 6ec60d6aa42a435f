#include "engine/wire/handshake.h"

#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxTransports = 32;

}  // namespace

void EndpointInfo::write(Writer& out) const {
  out.text(name).text(address).text(boot_id).put(key).count(transports.size());
  for (const std::string& transport : transports) out.text(transport);
}

EndpointInfo EndpointInfo::read(Reader& in) {
  EndpointInfo endpoint;
  endpoint.name = in.text(limits::kNameBytes);
  endpoint.address = in.text(limits::kNameBytes);
  endpoint.boot_id = in.text(limits::kNameBytes);
  endpoint.key = in.get<Key>();
  for (std::uint32_t left = in.count(kMaxTransports); left > 0; --left) {
    endpoint.transports.push_back(printable(in.text(limits::kNameBytes)));
  }
  in.finish();
  return endpoint;
}

std::string Hello::encode() const {
  Writer out;
  out.put(from).put(to).put(pairing).count(tickets.size());
  for (const Credential& ticket : tickets) out.put(ticket);
  endpoint.write(out);
  return out.take();
}

Hello Hello::read(Reader& in) {
  Hello hello{in.get<Incarnation>(), in.get<Incarnation>(), in.get<Key>()};
  for (std::uint32_t left = in.count(kMaxTickets); left > 0; --left) hello.tickets.push_back(in.get<Credential>());
  hello.endpoint = EndpointInfo::read(in);
  return hello;
}

std::string ConnectionHello::encode() const {
  return Writer().put(from).put(pairing).put(epoch).flag(express).text(transport).take();
}

ConnectionHello ConnectionHello::read(Reader& in) {
  ConnectionHello hello{in.get<Incarnation>(), in.get<Key>(), in.get<std::uint64_t>(), in.flag(),
                        std::string(in.text(limits::kNameBytes))};
  in.finish();
  return hello;
}

os::Address local_address_of(Incarnation incarnation) {
  return os::Address::local(fmt::format("crossdock-{:x}", static_cast<std::uint64_t>(incarnation)));
}

}  // namespace crossdock
