#include "engine/wire/protocol.h"

#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxTransports = 32;
constexpr std::size_t kMaxMessageBytes = 2048;

}  // namespace

void EndpointInfo::write(Writer& out) const {
  out.text(name).text(address).text(boot_id).put(key).count(transports.size());
  for (const std::string& transport : transports) out.text(transport);
}

EndpointInfo EndpointInfo::read(Reader& in) {
  EndpointInfo card;
  card.name = in.text(limits::kNameBytes);
  card.address = in.text(limits::kNameBytes);
  card.boot_id = in.text(limits::kNameBytes);
  card.key = in.get<Key>();
  for (std::uint32_t left = in.count(kMaxTransports); left > 0; --left) {
    card.transports.push_back(printable(in.text(limits::kNameBytes)));
  }
  in.finish();
  return card;
}

std::string Hello::encode() const {
  Writer out;
  out.put(from).put(to).put(pairing).count(tickets.size());
  for (const Credential& ticket : tickets) out.put(ticket);
  card.write(out);
  return out.take();
}

Hello Hello::read(Reader& in) {
  Hello hello{in.get<Incarnation>(), in.get<Incarnation>(), in.get<Key>()};
  for (std::uint32_t left = in.count(kMaxTickets); left > 0; --left) hello.tickets.push_back(in.get<Credential>());
  hello.card = EndpointInfo::read(in);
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

std::string Grant::encode() const {
  Writer out;
  out.put(access).flag(drained).count(buffers.size());
  for (const RemoteBuffer& buffer : buffers) {
    out.put(buffer.id)
        .put(buffer.kind)
        .put(buffer.device)
        .put(buffer.size)
        .put(buffer.sharing)
        .flag(buffer.mappable)
        .flag(buffer.lent)
        .flag(buffer.writable)
        .put(buffer.salted_origin);
  }
  out.count(layout.patterns().size());
  for (const Pattern& pattern : layout.patterns()) out.pattern(pattern);
  return out.take();
}

Grant Grant::read(Reader& in) {
  Grant grant;
  grant.access = in.choice(Access::read, Access::read_write);
  grant.drained = in.flag();
  for (std::uint32_t left = in.count(limits::kSegments); left > 0; --left) {
    grant.buffers.push_back({in.get<BufferId>(), in.choice(MemoryKind::host, MemoryKind::cuda), in.get<std::uint16_t>(),
                             in.get<std::uint64_t>(), in.choice(GpuSharing::none, GpuSharing::fabric), in.flag(),
                             in.flag(), in.flag(), in.get<std::uint64_t>()});
    if ((grant.buffers.back().salted_origin >> 61) != 0) throw Malformed("an offset is too large");
  }
  for (std::uint32_t left = in.count(limits::kSegments); left > 0; --left) {
    Pattern pattern = in.pattern();
    if (pattern.tag >= grant.buffers.size()) throw Malformed("a layout names no buffer");
    const RemoteBuffer& buffer = grant.buffers[pattern.tag];
    if (buffer.lent && buffer.mappable && pattern.high > buffer.size) throw Malformed("a layout leaves its buffer");
    grant.layout.append(std::move(pattern));
    if ((grant.layout.nbytes() >> 62) != 0) throw Malformed("a layout is too large");
  }
  in.finish();
  return grant;
}

std::string preamble() { return Writer().raw(kProtocolMagic).put(kWireVersion).take(); }

std::string frame(FrameKind kind, std::string_view body, std::size_t descriptors) {
  const FrameHeader header{static_cast<std::uint32_t>(body.size()), kind, static_cast<std::uint16_t>(descriptors)};
  return Writer().put(header).raw(body).take();
}

void write_error(Writer& out, const Error& error) {
  out.put(error.fault()).text(std::string_view(error.what()).substr(0, kMaxMessageBytes));
}

Error read_error(Reader& in, Fault fault) {
  const bool known = fault >= Fault::failed && fault <= Fault::limit_exceeded;
  const std::string_view message = in.text(kMaxMessageBytes);
  in.finish();
  return {known ? fault : Fault::failed, printable(message)};
}

os::Address local_address_of(Incarnation incarnation) {
  return os::Address::local(fmt::format("crossdock-{:x}", static_cast<std::uint64_t>(incarnation)));
}

Error as_error(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return {ours ? ours->fault() : Fault::failed, error.what()};
}

}  // namespace crossdock
