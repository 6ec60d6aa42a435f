#pragma once

#include "engine/channel/channel_state.h"

namespace crossdock {

/// Chooses how the channel reaches a peer's memory, connects to it, and adds the target. Both spans are single runs of
/// the peer that `ends` belongs to, but `counters` may be empty. The caller holds the channel's set-up mutex.
Channel::TargetId set_up_target(ChannelState& channel, TargetEnds& ends, const RemoteSpan& memory,
                                const RemoteSpan& counters);

}  // namespace crossdock
