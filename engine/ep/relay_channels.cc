#include "engine/ep/relay_channels.h"

#include <cstddef>

namespace crossdock::ep {

static_assert(offsetof(ProxyMailbox, arrived) == 0);

// The sender of a pinned relay has the host as its place. That rules out the path "gpu", on which the channel's thread
// calls CUDA.
RelayChannels::RelayChannels(Endpoint& endpoint, const Region& relay, const Region& mailbox)
    : sender(endpoint.channel({.place = relay.place().on_gpu() ? relay.place() : Place{},
                               .depth = kBuffers * kMaxChunks,
                               .max_blocks = 1})),
      receiver(endpoint.channel()),
      source(sender.add_source(relay)) {
  receiver.add_counters(mailbox.slice(0, sizeof(ChunkFlags)));
}

Channel::TargetId RelayChannels::connect(const Remote& relay, const Remote& mailbox) {
  return sender.add_target(relay, mailbox.slice(0, sizeof(ChunkFlags)));
}

}  // namespace crossdock::ep
