#include "engine/wire/ticket.h"

#include <stdexcept>

#include "crossdock/limits.h"
#include "crossdock/version.h"
#include "engine/os/socket.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

constexpr std::string_view kMagic = "XDTK";

// FNV-1a. The checksum only catches damage. It is the ticket's key that stops forgery.
std::uint64_t checksum(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

Ticket read_body(Reader& in) {
  Ticket ticket;
  ticket.owner = in.get<Incarnation>();
  ticket.owner_name = in.text(limits::kNameBytes);
  ticket.owner_addresses = in.text(os::kMaxAddressListBytes);
  os::Address::parse_list(ticket.owner_addresses, false);
  ticket.credential = in.get<Credential>();
  ticket.access = in.choice(Access::read, Access::read_write);
  ticket.named = in.flag();
  for (std::uint32_t left = in.count(limits::kSegments); left > 0; --left) {
    Ticket::Part part{.name = std::string(in.text(limits::kNameBytes)), .start = ticket.nbytes()};
    part.nbytes = in.get<std::uint64_t>();
    part.phase = in.get<std::uint8_t>();
    if (((part.nbytes | (part.start + part.nbytes)) >> 62) != 0) throw Malformed("a length is too large");
    part.description = in.text(limits::kDescriptionBytes);
    ticket.parts.push_back(std::move(part));
  }
  in.finish();
  return ticket;
}

}  // namespace

void require_access(Access granted, Access wanted) {
  if (allows(granted, wanted)) return;
  throw Error(Fault::access_denied, fmt::format("the ticket allows only {}; its owner must export it with access 'rw'",
                                                granted == Access::read ? "reading" : "writing"));
}

std::string Ticket::encode() const {
  Writer out;
  out.raw(kMagic).put(kWireVersion).put(owner).text(owner_name).text(owner_addresses);
  out.put(credential).put(access).flag(named).count(parts.size());
  for (const Part& part : parts) out.text(part.name).put(part.nbytes).put(part.phase).text(part.description);
  return out.put(checksum(out.bytes())).take();
}

Ticket Ticket::decode(std::string_view bytes) {
  if (!bytes.starts_with(kMagic)) throw std::invalid_argument("these bytes are not a crossdock ticket");
  try {
    Reader header(bytes.substr(kMagic.size()));
    if (const auto version = header.get<std::uint32_t>(); version != kWireVersion) {
      throw std::invalid_argument(
          fmt::format("the ticket is of format version {}, and this crossdock reads version {}: it is damaged, or from "
                      "another release",
                      version, kWireVersion));
    }
    const std::string_view body = bytes.substr(0, bytes.size() - sizeof(std::uint64_t));
    if (Reader(bytes.substr(body.size())).get<std::uint64_t>() != checksum(body)) throw Malformed("wrong checksum");
    Reader in(body);
    in.raw(kMagic.size() + sizeof kWireVersion);
    return read_body(in);
  } catch (const Malformed& error) {
    throw std::invalid_argument(
        fmt::format("the ticket is damaged ({}). Was it cut short, or sent as text?", error.what()));
  }
}

}  // namespace crossdock
