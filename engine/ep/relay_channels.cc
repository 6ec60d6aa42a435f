#include "engine/ep/relay_channels.h"

#include <algorithm>
#include <cstddef>

namespace crossdock::ep {
namespace {

// A target over a NIC takes memory in proportion to this. A message with more blocks goes as several writes.
constexpr int kMostBlocksInWrite = 4096 + 2;
static_assert(offsetof(Flags, ready) == 0);

}  // namespace

// A message has the most blocks when every other token is sent: the head, and then a row and its scales for each.
//
// The sender's place is the host even if the relay is pinned. That rules out the path "gpu", on which the channel's
// thread calls CUDA.
RelayChannels::RelayChannels(Endpoint& endpoint, const Region& relay, const Shape& shape)
    : max_blocks(static_cast<std::uint32_t>(std::min(shape.max_tokens + 2, kMostBlocksInWrite))),
      sender(endpoint.channel({.place = {}, .depth = 4 * kBuffers, .max_blocks = max_blocks})),
      receiver(endpoint.channel()),
      source(sender.add_source(relay)) {
  receiver.add_counters(relay.slice(0, sizeof(Flags::ready)));
}

Channel::TargetId RelayChannels::connect(const Remote& relay) {
  return sender.add_target(relay, relay.slice(0, sizeof(Flags::ready)));
}

}  // namespace crossdock::ep
