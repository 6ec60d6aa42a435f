#include "engine/channel/channel_calls.h"

#include "crossdock/limits.h"
#include "engine/wire/control_frames.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxQueuePairAddressBytes = 1024;

}  // namespace

std::string AttachCall::encode() const {
  Writer out;
  out.put(id).put(ticket).flag(counters.has_value());
  if (counters) out.put(counters->ticket).put(counters->offset).count(counters->count);
  out.flag(connection.has_value());
  if (connection) out.text(connection->transport).put(connection->nic).text(connection->address);
  return out.take();
}

AttachCall AttachCall::read(Reader& in) {
  AttachCall call{in.get<std::uint64_t>(), in.get<TicketProof>()};
  if (in.flag())
    call.counters = Counters{in.get<TicketProof>(), in.get<std::uint64_t>(), in.count(limits::kChannelCounters)};
  if (in.flag()) {
    call.connection = Connection{std::string(in.text(limits::kNameBytes)), in.get<std::uint8_t>(),
                                 std::string(in.text(kMaxQueuePairAddressBytes))};
  }
  in.finish();
  if (call.id == 0) throw Malformed("a target has no id");
  return call;
}

std::string AttachReply::encode() const { return Writer().text(address).flag(needs_flush).take(); }

AttachReply AttachReply::read(Reader& in) {
  AttachReply reply{std::string(in.text(kMaxQueuePairAddressBytes)), in.flag()};
  in.finish();
  return reply;
}

std::string DetachCall::encode() const {
  Writer out;
  write_error(out.put(id).put(caller), why);
  return out.take();
}

DetachCall DetachCall::read(Reader& in) {
  return {in.get<std::uint64_t>(), in.choice(TargetSide::holder, TargetSide::owner), read_reason(in)};
}

Error read_reason(Reader& in) { return read_error(in, in.get<Fault>()); }

}  // namespace crossdock
