#include "engine/channel/holder_end.h"

#include <future>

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
  const auto promise = std::make_shared<std::promise<AttachReply>>();
  std::future<AttachReply> result = promise->get_future();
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
    ends().pairing().client().call(CallKind::attach, call.encode(), [promise](const RpcReply& reply) {
      try {
        if (reply.error) throw Error(*reply.error);
        promise->set_value(AttachReply::read(reply.frame->body));
      } catch (const Error&) {
        promise->set_exception(std::current_exception());
      }
    });
  }
  wait_interruptibly(Duration::max(), [&](Duration turn) {
    ends().pairing().endpoint().require_open();
    return result.wait_for(turn) == std::future_status::ready;
  });
  return result.get();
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
