#include "engine/wire/calls.h"

#include "crossdock/limits.h"
#include "engine/os/cursor.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxRailAddressBytes = 1024;

template <class Call>
Call finished(Call call, const Reader& in) {
  in.finish();
  return call;
}

}  // namespace

std::string OpenCall::encode() const { return Writer().put(ticket).put(inflight_slot).take(); }

OpenCall OpenCall::read(Reader& in) {
  return finished(OpenCall{in.get<TicketProof>(), in.count(limits::kTickets - 1)}, in);
}

std::string Grant::encode() const {
  Writer out;
  // A grant may have megabytes of ids, and each time the text grew it would fault in fresh pages.
  constexpr std::size_t kBytesPerHead = 48;
  out.reserve(kBytesPerHead * (1 + buffers.size() + layout.patterns().size()) +
              sizeof(std::uint64_t) * layout.blocks());
  out.put(access).flag(drained).count(buffers.size());
  for (const RemoteBuffer& buffer : buffers) {
    out.put(buffer.id).put(buffer.kind).put(buffer.device).put(buffer.size).put(buffer.sharing);
    out.flag(buffer.mappable).flag(buffer.lent).flag(buffer.writable).put(buffer.salted_origin);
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

std::string ExportMemoryCall::encode() const {
  return Writer().put(ticket).put(buffer_index).put(position).text(transport).take();
}

ExportMemoryCall ExportMemoryCall::read(Reader& in) {
  return finished(ExportMemoryCall{in.get<TicketProof>(), in.get<std::uint32_t>(), in.get<std::uint64_t>(),
                                   std::string(in.text(limits::kNameBytes))},
                  in);
}

std::string DrainCall::encode() const { return Writer().put(ticket).flag(owner_is_closing).take(); }

DrainCall DrainCall::read(Reader& in) { return finished(DrainCall{in.get<TicketId>(), in.flag()}, in); }

std::string RailCall::encode() const {
  return Writer().text(transport).put(epoch).put(pair).put(queues).text(address).take();
}

RailCall RailCall::read(Reader& in) {
  return finished(RailCall{std::string(in.text(limits::kNameBytes)), in.get<std::uint64_t>(), in.get<NicPair>(),
                           in.get<std::uint8_t>(), std::string(in.text(kMaxRailAddressBytes))},
                  in);
}

std::string AtomicCall::encode() const { return Writer().put(ticket).put(offset).put(atomic).flag(is_signal).take(); }

AtomicCall AtomicCall::read(Reader& in) {
  const AtomicCall call{in.get<TicketProof>(), in.get<std::uint64_t>(), in.get<Atomic>(), in.flag()};
  in.finish();
  if (call.atomic.kind > Atomic::Kind::compare_swap) throw Malformed("an unknown atomic");
  return call;
}

std::pair<std::uint64_t, std::uint32_t> locate_word(const Layout& layout, std::uint64_t offset) {
  const Cursor word(layout, offset);
  if (word.ended()) throw Error(Fault::access_denied, "the word lies outside the ticket");
  // Adjacent runs are not always merged, but then the layout's user has split the word on purpose.
  if (word.left() < sizeof(std::uint64_t) || word.address() % sizeof(std::uint64_t) != 0) {
    throw Error(Fault::failed, "the word is not 8 adjacent bytes, aligned to 8, in its owner's memory");
  }
  return {word.address(), word.tag()};
}

}  // namespace crossdock
