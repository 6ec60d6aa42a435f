#include "engine/channel/holder_end.h"

#include "engine/os/interruptible_wait.h"

namespace crossdock {

std::shared_ptr<HolderEnd> HolderEnd::make(TargetEnds& ends) {
  auto end = std::make_shared<HolderEnd>(ends);
  const std::scoped_lock lock(ends.peer().mutex());
  ends.pairing().endpoint().require_open();
  ends.add(end);
  return end;
}

HolderEnd::HolderEnd(TargetEnds& ends) : TargetEnd(ends, TargetSide::holder, ends.pairing().endpoint().next_number()) {}

AttachReply HolderEnd::attach(const TargetSpans& spans, std::optional<AttachCall::Connection> connection) {
  struct Result {
    std::optional<Fault> fault;
    std::string bytes;  ///< The reply, or the error's message.
    std::atomic<bool> known = false;
  };
  const auto result = std::make_shared<Result>();
  {
    const std::scoped_lock lock(ends().peer().mutex());
    const auto name_of = [&](const RemoteSpan& span) {
      return ends().pairing().prove(remote_of(span)->ticket.credential);
    };
    AttachCall call{.id = id(), .ticket = name_of(spans.memory), .connection = std::move(connection)};
    if (spans.counters.nbytes() > 0) {
      call.counters = {name_of(spans.counters), offset_of(spans.counters),
                       static_cast<std::uint32_t>(spans.counters.nbytes() / sizeof(std::uint64_t))};
    }
    ends().pairing().client().call(CallKind::attach, call.encode(), [result](const RpcReply& reply) {
      if (reply.error) result->fault = reply.error->fault();
      result->bytes = reply.error ? std::string_view(reply.error->what()) : reply.frame->body.rest();
      result->known = true;
    });
  }
  poll_interruptibly(Duration::max(), [&] {
    ends().pairing().endpoint().require_open();
    return result->known.load();
  });
  if (result->fault) throw Error(*result->fault, result->bytes);
  Reader in(result->bytes);
  return AttachReply::read(in);
}

Channel::TargetId HolderEnd::hand_over(ChannelState& channel, std::unique_ptr<ChannelState::Target> target,
                                       const std::map<Channel::SourceId, KeyTable>& keys) {
  target->end = std::static_pointer_cast<TargetEnd>(shared_from_this());
  unless_stopped([&] {
    target_ = channel.add_target(target, keys);
    channel_ = channel.shared_from_this();
  });
  return target_;
}

bool HolderEnd::release() { return channel_ && channel_->release_target(target_).second; }

void HolderEnd::finish(const Error& why) {
  if (channel_) std::exchange(channel_, nullptr)->finish_target(target_, why);
}

}  // namespace crossdock
