#pragma once

#include "engine/channel/channel_state.h"

namespace crossdock {

/// The holder's end of a target. The thread that adds the target attaches it, and then hands the target to the channel.
/// If that thread gives up, it stops the end.
class HolderEnd final : public TargetEnd {
 public:
  /// Lists the end with its peer. The caller holds no lock.
  static std::shared_ptr<HolderEnd> make(TargetEnds& ends);

  explicit HolderEnd(TargetEnds& ends);

  /// Has the owner make its end, and waits for the reply.
  AttachReply attach(const TargetSpans& spans, std::optional<AttachCall::Connection> connection);
  /// `keys` has those of the channel's sources, if a NIC reaches the target.
  Channel::TargetId hand_over(ChannelState& channel, std::unique_ptr<ChannelState::Target> target,
                              const std::map<Channel::SourceId, KeyTable>& keys = {});

 private:
  bool release() override;
  void finish(const Error& why) override;

  std::shared_ptr<ChannelState> channel_;
  Channel::TargetId target_{};
};

}  // namespace crossdock
